import re

import pytest

from tests.manual import ROOT, blocks


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/images.md", "docs/exact.md"])
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    [code] = blocks(page)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)


def test_the_architecture_page_lists_the_folders_that_exist():
    listed = set(re.findall(r"^\| `([\w/]+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE))
    packages = {path.parent for root in ("unspool", "client", "export") for path in (ROOT / root).rglob("__init__.py")}
    assert {str(package.relative_to(ROOT)) for package in packages} - listed == {"unspool"}
    assert [folder for folder in listed if not (ROOT / folder).is_dir()] == []
