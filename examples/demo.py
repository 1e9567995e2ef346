"""Start the server, send it a photograph as a 16-bit TIFF, and compare its lossy and lossless coding."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from unspool import SetupError
from unspool.common.devices import resolve_device
from unspool.serving.background import running_server
from unspool_client import Client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--quality", type=float, default=3)
    parser.add_argument("--output", type=Path, default=Path("out"))
    args = parser.parse_args()

    from skimage.data import astronaut  # A NASA photograph, in the public domain, that ships inside the wheel.

    args.output.mkdir(parents=True, exist_ok=True)
    tiff, comparison = args.output / "astronaut.tif", args.output / "demo.png"
    photograph = astronaut().astype(np.uint16) * 257
    tifffile.imwrite(tiff, photograph, photometric="rgb")

    device = resolve_device(args.device)
    print(f"Starting Triton on the {device.upper()}. The first start also builds the models.", flush=True)
    models = "--models=reconstruct,compress,decompress"
    with running_server(f"--device={device}", models) as server, Client(server.grpc) as client:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            result = client.reconstruct(tiff, args.quality)
            seconds.append(time.perf_counter() - start)
        lossless = client.compress(tiff, max_error=0)
        [restored] = client.decompress([lossless])
    if not np.array_equal(restored, photograph):
        sys.exit("The lossless file did not decode to the original samples.")

    original = photograph / 65535
    height, width, _ = original.shape
    psnr = -10 * np.log10(np.mean((result.image - original) ** 2))
    pair = np.concatenate([original, result.image], axis=1)
    Image.fromarray(np.rint(pair * 255).astype(np.uint8)).save(comparison)

    def size(bits_per_pixel: float) -> str:
        return f"{bits_per_pixel * height * width / 8:,.0f} bytes, {bits_per_pixel:.3f} bits a pixel"

    print(f"Sent        {tiff}: {width}x{height}, RGB widened from 8 to 16 bits, {tiff.stat().st_size:,} bytes")
    print(f"Lossless    {size(8 * len(lossless) / (height * width))}, and every sample came back unchanged")
    print(f"Lossy       {size(result.bits_per_pixel)}, with a PSNR of {psnr:.2f} dB at quality {args.quality:g}")
    print(f"Time        {np.median(seconds[1:]) * 1000:.0f} ms a lossy request; the first took {seconds[0]:.1f} s")
    print(f"Wrote       {comparison}: the original on the left, the lossy result on the right")


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
