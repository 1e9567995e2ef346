"""The manual's examples, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def promised_output(code):
    """The comments beside an example's calls of `print`."""
    return re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
