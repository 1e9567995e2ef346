"""Wrote `recorded/`. It needs the release's code, so run it only in a checkout of the commit that added it.

The archive holds `.nic` files with their pixels, class folders, their pack (whole and unfinished), loader states with
the batches they had left, a very narrow checkpoint, and a repository built with that checkpoint.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from compressai.models import ScaleHyperprior
from PIL import Image

import unspool
from tests.pictures import photograph
from tests.release import surface
from tests.release.stored import PACK_OPTIONS, RECORDED, loader


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def record_surface():
    signatures = {name: surface.parameters(name) for name in surface.CALLABLES}
    flags = {}
    for command in surface.COMMANDS:
        flags |= surface.flags(surface.parser_of(command), command)
    for file, table in (("signatures.json", signatures), ("flags.json", flags)):
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in table.items())
        (RECORDED / file).write_text(f"{{\n{lines}\n}}\n")


def record_file(path, codec, image, quality):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(codec.encode(image, quality))
    np.save(path.with_suffix(".npy"), codec.decode(path))


def record_files(folder):
    codec, photo = unspool.Codec(device="cpu"), photograph(40, 56)
    record_file(folder / "rgb.nic", codec, photo, 3)
    record_file(folder / "gray16.nic", codec, photo[:21, :33, 1].astype(np.uint16) * 16, 6)
    record_file(folder / "rgba.nic", codec, np.dstack([photo, photo[::-1, :, 0]])[:17, :19], 1.5)
    record_file(folder / "two_tiles.nic", codec, np.tile(photo[:3], (1, 20, 1)), 4)


def record_datasets(folder):
    for number in range(12):
        path = folder / "photos" / "abc"[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        small = Image.fromarray(photograph(256, 256, number)).resize((28 + number, 26)).rotate(90 * (number // 3))
        small.point(lambda level: level & 0xF0).save(path)
    run("unspool", "pack", folder / "photos", folder / "packed", *PACK_OPTIONS)
    run("unspool", "pack", folder / "photos", folder / "unfinished", *PACK_OPTIONS, "--shard=0/2")
    for name in ("packed", "photos"):
        batches = loader(folder / name)
        batches.set_epoch(2)
        remaining = iter(batches)
        next(remaining)
        (folder / f"{name}-state.json").write_text(json.dumps(batches.state_dict()))
        images, labels = zip(*remaining, strict=True)
        np.savez(folder / f"{name}-rest.npz", images=torch.cat(images), labels=torch.cat(labels))


def record_checkpoint(folder):
    torch.manual_seed(0)
    model = ScaleHyperprior(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    pictures = torch.from_numpy(np.stack([photograph(64, 64, number) for number in range(3)])).permute(0, 3, 1, 2) / 255
    for _ in range(200):
        optimizer.zero_grad()
        (model(pictures)["x_hat"] - pictures).square().mean().backward()
        optimizer.step()
    with tempfile.NamedTemporaryFile() as weights:
        torch.save(model.state_dict(), weights.name)
        run("unspool_export", "from-compressai", weights.name, folder / "narrow")
    codec = unspool.Codec(folder / "narrow", "cpu")
    record_file(folder / "narrow-files" / "rgb.nic", codec, photograph(40, 56), 3)
    run("unspool", "build", "--device=cpu", "--checkpoint", folder / "narrow", "--output", folder / "repository")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    record_surface()
    with tempfile.TemporaryDirectory() as scratch:
        record_files(Path(scratch, "files"))
        record_datasets(Path(scratch))
        record_checkpoint(Path(scratch))
        with tarfile.open(RECORDED / "stored.tar.xz", "w:xz") as archive:
            archive.add(scratch, ".", filter=anonymous)
