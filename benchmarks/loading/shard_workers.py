"""How `ShardSource` scales with DALI's workers, where inflating gzipped shards is the bottleneck.

python -m benchmarks.loading.shard_workers
"""

import contextlib
import gzip
import io
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from nvidia.dali import fn, pipeline_def

from benchmarks import measure
from benchmarks.loading.photos import imagenet_sized
from unspool.dali import ShardSource

SHARDS, SAMPLES_PER_SHARD = 32, 8


def write_shards(folder: Path) -> None:
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for number, picture in enumerate(imagenet_sized([], SAMPLES_PER_SHARD)):
            bitmap = b"P6 %d %d 255 " % picture.shape[1::-1] + picture.tobytes()
            for name, content in ((f"{number}.ppm", bitmap), (f"{number}.cls", b"%d" % number)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    first, *others = (folder / f"{copy:05d}.tar.gz" for copy in range(SHARDS))
    first.write_bytes(gzip.compress(tar.getvalue(), 1))
    for path in others:
        path.hardlink_to(first)


def samples_per_second(folder: Path, workers: int) -> float:
    """Of the first epoch, with nothing decoded."""

    @pipeline_def(batch_size=64, num_threads=1, device_id=None, py_num_workers=workers)
    def define() -> Any:
        source = ShardSource(folder, 64, fields=["label"])
        options = {"batch": True, "batch_info": True, "parallel": True, "prefetch_queue_depth": 2 * workers}
        return fn.external_source(source, num_outputs=1, **options)[0]

    pipeline = define()
    pipeline.build()
    count, begun = 0, time.perf_counter()
    with contextlib.suppress(StopIteration):
        while True:
            count += len(pipeline.run()[0])
    return round(count / (time.perf_counter() - begun), 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder))
        rates = {
            workers: measure.spread([samples_per_second(Path(folder), workers) for _ in range(3)]) for workers in (1, 4)
        }
    print(f"Samples a second, by workers: {rates}")
    measure.save("shard-workers", {"samples_per_second": rates})


if __name__ == "__main__":
    main()
