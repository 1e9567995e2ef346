"""Making the `tritonserver` binary of the `nvidia-pytriton` wheel runnable."""

import importlib.util
import os
import py_compile
import shutil
import sys
from pathlib import Path

from find_libpython import find_libpython

from unspool.common.errors import SetupError
from unspool.serving import backends
from unspool.serving.models import numpy_2

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def prepare(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """Lay out a backend directory in `scratch`. Return the command's start and its environment."""
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise SetupError(
            'Triton is not installed. For the CPU, install the "server" extra. Beside a "gpu" extra, run '
            "`pip install --no-deps nvidia-pytriton==0.7.0`."
        )
    package = Path(spec.origin).parent
    home = package / "tritonserver"
    stub = home / "python_backend_stubs" / PYTHON_VERSION / "triton_python_backend_stub"
    if not stub.exists():
        offered = ", ".join(sorted(folder.name for folder in stub.parents[1].iterdir()))
        raise SetupError(f"Triton's wheel does not support Python {PYTHON_VERSION}. It supports {offered}.")

    python_backend = scratch / "backends" / "python"
    python_backend.mkdir(parents=True)
    # Without their permissions: the installation may be read-only.
    for file in (*filter(Path.is_file, (home / "backends" / "python").iterdir()), stub):
        shutil.copyfile(file, python_backend / file.name)
    (python_backend / stub.name).chmod(0o755)
    shutil.copyfile(numpy_2.__file__, python_backend / "unspool_numpy_2.py")
    with (python_backend / "triton_python_backend_utils.py").open("a") as utilities:  # Every stub imports these.
        utilities.write(
            "\nimport c_python_backend_utils as _stub, unspool_numpy_2\nunspool_numpy_2.mend(_stub, globals())\n"
        )
    for name in backends.NAMES:
        folder = python_backend.with_name(name)
        folder.mkdir()
        (folder / "model.py").write_text(f"from {backends.__name__}.{name} import TritonPythonModel\n")
    pin_imports(python_backend.parent)

    # A folder of its own, because putting all of /usr/lib first could hide the GPU driver's libraries.
    libraries = scratch / "lib"
    libraries.mkdir()
    name = f"libpython{PYTHON_VERSION}"
    if (libpython := find_libpython()) is None:
        raise SetupError(f"Triton needs {name}.so. Install it (apt install {name}), or use another Python.")
    (libraries / f"{name}.so.1.0").symlink_to(libpython)
    environment = {
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", package.with_name("nvidia_pytriton.libs"), libraries),
        # The stub takes its packages from the first python3 on PATH.
        "PATH": prepended("PATH", Path(sys.executable).parent),
    }
    return [str(home / "bin" / "tritonserver"), f"--backend-directory={python_backend.parent}"], environment


def pin_imports(folder: Path) -> None:
    """Make the models in this folder import what this process does. The stub ignores PYTHONPATH."""
    search_path = [str(Path(entry).resolve()) for entry in sys.path]
    for model in folder.rglob("model.py"):
        model.write_bytes(f"import sys\nsys.path[:0] = {search_path!a}\n".encode() + model.read_bytes())
        # Now, because a Triton that polls would take the bytecode that its stub writes for a change of the model.
        py_compile.compile(str(model), dfile=model.name, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)


def prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
