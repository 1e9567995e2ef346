"""Start the server, send it a photograph as a 16-bit TIFF, and compare what comes back."""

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
    with running_server(f"--device={device}", "--models=reconstruct") as server, Client(server.grpc) as client:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            result = client.reconstruct(tiff, args.quality)
            seconds.append(time.perf_counter() - start)

    original = photograph / 65535
    height, width, _ = original.shape
    psnr = -10 * np.log10(np.mean((result.image - original) ** 2))
    pair = np.concatenate([original, result.image], axis=1)
    Image.fromarray(np.rint(pair * 255).astype(np.uint8)).save(comparison)
    print(f"Sent        {tiff}: {width}x{height}, 16-bit RGB, {tiff.stat().st_size:,} bytes, over gRPC")
    print(
        f"Compressed  {result.bits_per_pixel * height * width / 8:,.0f} bytes, {result.bits_per_pixel:.3f} bits a pixel"
    )
    print(f"PSNR        {psnr:.2f} dB at quality {args.quality:g}")
    print(f"Time        {np.median(seconds[1:]) * 1000:.0f} ms a request; the first took {seconds[0] * 1000:.0f} ms")
    print(f"Wrote       {comparison}: the original on the left, the reconstruction on the right")


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
