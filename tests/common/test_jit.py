"""These also fail if Numba changes its compiler's lock or its cache setting, neither of which is public."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from numba.core import event

import unspool
from tests.forking import in_child
from unspool.common.jit import jit


def test_a_fork_while_another_thread_compiles():
    parent, compiling = os.getpid(), threading.Event()

    class Linger(event.Listener):
        def on_start(self, _):
            if os.getpid() == parent:
                compiling.set()
                time.sleep(0.3)

        def on_end(self, _):
            pass

    first, second = (jit(eval(f"lambda x: x + {number}")) for number in (1, 2))  # with no file, so never cached
    with event.install_listener("numba:compile", Linger()):
        thread = threading.Thread(target=first, args=(1,))
        thread.start()
        compiling.wait()
        assert in_child(lambda: second(1)) == 3
        thread.join()


@pytest.fixture
def read_only(tmp_path):
    """Run code beside a copy of the package, where neither that nor the home folder can be written."""
    (tmp_path / "tmp").mkdir()
    site = tmp_path / "site"
    shutil.copytree(Path(unspool.__file__).parent, site / "unspool", ignore=shutil.ignore_patterns("__pycache__"))
    (site / "doubling.py").write_text("from unspool.common.jit import jit\n@jit\ndef double(x):\n    return 2 * x\n")
    # Files in the way of the folders stop even root, which permissions would not.
    for folder in {path.parent for path in site.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment = inherited | {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}

    def run(code, **variables):
        command = [sys.executable, "-c", f"import unspool; assert '/site/' in unspool.__file__\n{code}"]
        return subprocess.check_output(command, cwd=site, env=environment | variables, text=True).strip()

    return run


def test_compiled_code_is_kept_with_a_read_only_home(read_only, tmp_path):
    code = "from doubling import double; print(double(4), len(double.stats.cache_hits))"
    assert [read_only(code), read_only(code)] == ["8 0", "8 1"]
    assert read_only(code, UNSPOOL_CACHE=str(tmp_path / "chosen")) == "8 0"
    assert list((tmp_path / "chosen").rglob("*.nbc"))
    assert read_only(code, UNSPOOL_CACHE=str(tmp_path / "home" / "unwritable")) == "8 0"


def test_every_part_imports_and_caches_with_a_read_only_home(read_only, tmp_path):
    code = """
import os, unspool.dali
from unspool import *
from unspool.common.cache import cached_file, place_cupy_cache
place_cupy_cache()
print(cached_file(["key"], ".plan", lambda: b"built"), os.environ["CUPY_CACHE_DIR"])
"""
    plan, cupy_cache = map(Path, read_only(code).split())
    assert plan.read_bytes() == b"built"
    assert plan.parent == cupy_cache.parent == tmp_path / "tmp" / f"unspool_cache_{os.getuid()}"


def test_onnx_runtime_starts_quietly_with_a_read_only_home(read_only, capfd):
    code = """
import unspool.common.runtimes as runtimes, unspool.codec
runtimes.cpu_session(unspool.codec.load_checkpoint().synthesis_path)
"""
    assert (read_only(code), capfd.readouterr().err) == ("", "")


def test_a_temporary_cache_that_others_can_write_is_not_used(read_only, tmp_path):
    shared = tmp_path / "tmp" / f"unspool_cache_{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    used = Path(read_only("from unspool.common.cache import cache_folder; print(cache_folder())"))
    assert used != shared
    assert used.stat().st_mode & 0o777 == 0o700
