import re
import subprocess
import sys

from tests.manual import ROOT, blocks
from tests.video.clips import encode


def test_examples_print_what_their_comments_say(tmp_path):
    (tmp_path / "walk.mp4").write_bytes(encode(count=30, size=(720, 1280), preset="ultrafast"))
    (tmp_path / "run.webm").write_bytes(encode("libvpx-vp9", "webm", count=2, size=(360, 640)))
    code = "".join(blocks("docs/video.md"))
    script = f"import os, unspool\nos.chdir({str(tmp_path)!r})\n{code}"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    promised = [line for comment in re.findall(r"print\(.*  # (.*)", code) for line in comment.split(", then ")]
    assert printed.splitlines() == promised
