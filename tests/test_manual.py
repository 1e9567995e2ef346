import re

import pytest

from tests.manual import ROOT, blocks, promised_output


@pytest.mark.parametrize("page", ["docs/api.md", "docs/images.md", "docs/exact.md"])
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    [code] = blocks(page)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == promised_output(code)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_every_link_resolves():
    links = [
        (page, link)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    ]
    assert links
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_architecture_page_lists_the_folders_that_exist():
    listed = set(re.findall(r"^\| `([\w/]+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE))
    packages = {path.parent for root in ("unspool", "client", "export") for path in (ROOT / root).rglob("__init__.py")}
    assert {str(package.relative_to(ROOT)) for package in packages} - listed == {"unspool"}
    assert [folder for folder in listed if not (ROOT / folder).is_dir()] == []
