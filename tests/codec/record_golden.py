"""Write golden files for the shipped weights: `python -m tests.codec.record_golden`.

Their names start with the weights' identity. Those of weights that were never released are removed.
"""

import hashlib
import json

import numpy as np
import tifffile

from tests.codec.files import symbols
from tests.codec.test_format import GOLDEN, SYMBOL_HASHES
from tests.pictures import photograph
from unspool import Codec
from unspool.codec import read_header
from unspool.codec.learned.checkpoint import RETIRED

FIVE_BANDS = np.dstack([photograph(20, 37), photograph(20, 37, 1)[..., :2]]).astype(np.uint16) * 15 + 100
CASES = {
    "psnr-two-tiles": (photograph(40, 530), 3, "psnr"),
    "trellis-two-tiles": (photograph(40, 530), 4, "psnr", 2),
    "vision-five-bands": (FIVE_BANDS, 5.5, "vision"),
    "one-pixel": (np.full((1, 1), 200, np.uint8), 1, "psnr"),
}


def main():
    codec, hashes = Codec(device="cpu"), dict(SYMBOL_HASHES)
    for name in SYMBOL_HASHES:
        if read_header(GOLDEN / f"{name}.nic").identity not in RETIRED:
            del hashes[name]
            for suffix in ("nic", "tif"):
                (GOLDEN / f"{name}.{suffix}").unlink()
    for case, arguments in CASES.items():
        name, data = f"{codec.checkpoint.identity}-{case}", codec.encode(*arguments)
        (GOLDEN / f"{name}.nic").write_bytes(data)
        tifffile.imwrite(GOLDEN / f"{name}.tif", codec.decode(data), compression="zlib")
        hashes[name] = hashlib.sha256(symbols(codec, data).astype("<i2").tobytes()).hexdigest()
    (GOLDEN / "symbols.json").write_text(json.dumps(hashes, indent=1) + "\n")


if __name__ == "__main__":
    main()
