import re

import pytest

from tests.manual import blocks


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/images.md", "docs/exact.md"])
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    [code] = blocks(page)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
