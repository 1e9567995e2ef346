"""What two classifiers lose to the codec and to JPEG, and the bytes saved for the same answers.

python -m benchmarks.codec.accuracy --labelled imagenet-sample-images/ --unlabelled sharp256/

The labelled folder has one ImageNet file for each class, and their names sort in class order. docs/benchmarks.md says
where both folders come from.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import save
from unspool import Codec
from unspool.common.cores import core_count
from unspool_export.answers import QUALITIES, compare, report
from unspool_export.classifiers import Classifier

JUDGES = {"resnet50": "timm/resnet50.a1_in1k", "vit-base": "google/vit-base-patch16-224"}
CLASSES = 1000


def pictures(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpeg", ".jpg", ".png"))


def read(path: Path) -> np.ndarray:
    with Image.open(path) as picture:
        return np.array(picture.convert("RGB"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--labelled", type=Path, metavar="DIR")
    add("--unlabelled", type=Path, metavar="DIR")
    add("--judges", type=Path, metavar="DIR", help=f"holds the folders {' and '.join(JUDGES)} (default: download them)")
    add("--tune", nargs="+", choices=["vision", "psnr"], default=["vision"])
    add("--qualities", nargs="+", type=float, default=QUALITIES)
    add("--every", type=int, default=1, metavar="N", help="take every N-th image, for a quick look")
    add("--checkpoint", type=Path)
    add("--device", default="auto")
    add("--name", default="accuracy", help="of the results' file (default: %(default)s)")
    args = parser.parse_args()
    if not (args.labelled or args.unlabelled):
        parser.error("give --labelled, --unlabelled or both")
    if args.labelled and len(pictures(args.labelled)) != CLASSES:
        parser.error(f"{args.labelled} must hold {CLASSES} images, one for each class")
    return args


def main() -> None:
    args, start = parse_arguments(), time.perf_counter()
    folders = {kind: folder for kind in ("labelled", "unlabelled") if (folder := getattr(args, kind))}
    with ThreadPoolExecutor(core_count()) as pool:
        reading = {kind: pool.map(read, pictures(folder)[:: args.every]) for kind, folder in folders.items()}
        codec = Codec(args.checkpoint, args.device)
        sources = {name: str(args.judges / name) for name in JUDGES} if args.judges else JUDGES
        judges = {name: Classifier(source, codec.device) for name, source in sources.items()}
        images = {kind: list(arrays) for kind, arrays in reading.items()}
    print(f"Ready after {time.perf_counter() - start:.0f} s")
    results = {"weights": codec.checkpoint.identity, "judges": JUDGES}
    for tune in args.tune:
        for kind, arrays in images.items():
            labels = range(0, CLASSES, args.every) if kind == "labelled" else None
            measured = compare(arrays, judges, codec, {"tune": tune}, args.qualities, labels)
            results.setdefault(tune, {})[kind] = measured
            save(args.name, results)
            print(f"\n{folders[kind].name}, tune {tune}, after {time.perf_counter() - start:.0f} s", flush=True)
            print(report(measured), flush=True)


if __name__ == "__main__":
    main()
