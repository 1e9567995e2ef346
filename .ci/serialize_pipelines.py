"""Serialize the server's pipelines under the installed DALI, and run the CPU one. Needs only DALI and NumPy.

CI runs this with the DALI version of the container that docker/Dockerfile pins, which is older than the wheel's.
"""

import sys
from pathlib import Path

import numpy as np
import nvidia.dali

sys.path.insert(0, str(Path(__file__).parents[1]))

from unspool.serving.launcher.dali_pipeline import serialize_normalize


def main() -> None:
    serialized = {"cpu": serialize_normalize("cpu"), "gpu": serialize_normalize("gpu")}
    pipeline = nvidia.dali.Pipeline.deserialize(serialized["cpu"], exec_dynamic=False, prefetch_queue_depth=1)
    samples = np.arange(18, dtype=np.uint16).reshape(2, 3, 3) * 3001
    pixmap = b"P6\n3 2\n65535\n" + samples.astype(">u2").tobytes()
    (pixels,) = pipeline.run(file=[np.frombuffer(bytearray(pixmap), np.uint8)])
    np.testing.assert_array_equal(np.rint(np.asarray(pixels[0]) * 65535), samples)
    sizes = ", ".join(f"{device} {len(data)} bytes" for device, data in serialized.items())
    print(f"DALI {nvidia.dali.__version__} serialized `normalize` ({sizes}) and ran it on the CPU")


if __name__ == "__main__":
    main()
