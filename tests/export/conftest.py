import pytest
from PIL import Image

from tests.pictures import photograph


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    for number in range(3):
        Image.fromarray(photograph(128, 192, number)).save(folder / f"{number}.png")
    (folder / "notes.txt").write_text("not a picture")
    return folder


@pytest.fixture
def export(monkeypatch):
    """Run `unspool-export` in this process, which has already paid for importing PyTorch."""
    from unspool_export.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["unspool-export", *map(str, arguments)])
        main()

    return run
