"""How often a pretrained ResNet-50 gives the same top class after the codec, and after JPEG of the same size.

    python -m benchmarks.codec.agreement --photos DIR

Use photographs that the codec was not trained on. The weights are downloaded from Hugging Face.
"""

import argparse
import bisect
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from tqdm import tqdm

from benchmarks import measure
from benchmarks.loading.photos import add_photo_options, as_jpeg, crops_by_photo
from unspool import Codec
from unspool.common.devices import to_host
from unspool.images import read_image

MODEL = "resnet50.a1_in1k"
CONFIDENT = 0.5  # Photographs of things outside ImageNet's classes change their top class for almost no reason.


def jpeg_of_size(picture: np.ndarray, size: int) -> bytes:
    """The lowest quality that takes at least `size` bytes, so that rounding favours JPEG."""
    below = bisect.bisect_left(range(1, 100), size, key=lambda quality: len(as_jpeg(picture, quality, optimize=True)))
    return as_jpeg(picture, below + 1, optimize=True)


def share(hits: np.ndarray, photos: np.ndarray) -> dict[str, Any]:
    """With a 95% interval from resampling whole photographs, because crops of one are not independent."""
    if not len(hits):
        return {"images": 0}
    groups = np.unique(photos, return_inverse=True)[1]
    agreeing, counts = np.bincount(groups, hits), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    interval = np.percentile(agreeing[draws].sum(1) / counts[draws].sum(1), [2.5, 97.5])
    return {"images": len(hits), "share": round(float(hits.mean()), 4), "interval": interval.round(4).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_photo_options(parser)
    args = parser.parse_args()

    codec, device = Codec(), "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(MODEL, pretrained=True).eval().to(device)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos, pictures = zip(*crops_by_photo(args.photos, args.crops), strict=True)
    rows = []
    for picture in tqdm(pictures, unit=" images", mininterval=5):
        nic = codec.encode(picture, args.quality)
        jpeg = jpeg_of_size(picture, len(nic))
        versions = [picture, to_host(codec.decode(nic)), read_image(jpeg)]
        with torch.inference_mode():
            batch = torch.stack([prepare(Image.fromarray(version)) for version in versions])
            confidence, top = model(batch.to(device)).softmax(1).max(1)
        rows.append((confidence[0].item() > CONFIDENT, *(top[1:] == top[0]).tolist(), len(nic), len(jpeg)))

    table, sources = np.array(rows), np.array(photos)
    confident = table[:, 0] == 1
    results = {
        "model": MODEL,
        "weights": codec.checkpoint.identity,
        "quality": args.quality,
        "photos": len(set(photos)),
    }
    for name, column in (("nic", 1), ("jpeg", 2)):
        results[name] = {
            "mean_bytes": round(table[:, column + 2].mean()),
            "same_top_class": share(table[:, column], sources),
            "same_top_class_where_confident": share(table[confident, column], sources[confident]),
        }
        print(f"{name}: {results[name]}")
    measure.save("agreement", results)


if __name__ == "__main__":
    main()
