"""Entropy decoding of small plans from recorded launches. Preparing them takes longer than a region's kernels run.

A recording fixes its kernels' sizes and addresses, so it serves plans of one size and has buffers of its own. It is
not a CUDA graph, because capturing one breaks any other thread that synchronizes the device meanwhile.
"""

import cachetools
import cupy
import numpy as np

from unspool.codec.learned.backend import Symbols
from unspool.codec.learned.entropy.gpu import READ_PAST, GpuEntropyCoder, upload, upload_offsets
from unspool.codec.learned.planning.plan import Plan
from unspool.codec.learned.transfers import mapped
from unspool.common.kernels import Launch, deferred_launches

MOST_LATENTS, MOST_BYTES = 4096, 2**20
# New buffers take milliseconds, so only a size that keeps coming is recorded, and no recording is ever replaced.
SIGHTINGS, MOST_RECORDINGS, REMEMBERED_SIZES = 4, 8, 16


class _Recording:
    _room: cupy.cuda.MemoryPointer

    def __init__(self) -> None:
        self._launches: list[Launch] = []

    def run(self, coder: GpuEntropyCoder, plan: Plan) -> Symbols:
        if self._launches:
            upload(plan, self._room)
        else:
            self._record(coder, plan)
        for launch in self._launches:
            launch()
        faults = mapped(len(plan.tiles), np.uint8)  # They are read after another thread may have started its call.
        self._faults.copy_to_host_async(faults.ctypes.data, faults.size)
        return Symbols._make([*self._decoded, faults])

    def _record(self, coder: GpuEntropyCoder, plan: Plan) -> None:
        # The pool could cut the buffers from large blocks, and then never free those.
        with cupy.cuda.using_allocator(None), deferred_launches() as launches:
            self._room, self._faults = cupy.cuda.alloc(MOST_BYTES + READ_PAST), cupy.cuda.alloc(len(plan.tiles))
            upload(plan, self._room)
            self._decoded = coder.launch_decoding(plan, np.uintp(self._faults.ptr))
        self._launches = launches


class Replays:
    """For one stream. The next call overwrites the symbols."""

    def __init__(self) -> None:
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._seen: cachetools.LRUCache[tuple[int, ...], int] = cachetools.LRUCache(REMEMBERED_SIZES)

    def decode_tiles(self, coder: GpuEntropyCoder, plan: Plan) -> Symbols:
        tiles = plan.tiles
        if tiles.latents > MOST_LATENTS or upload_offsets(plan)[-1] > MOST_BYTES:
            return coder.decode_tiles(plan)
        size = len(tiles), tiles.cells, tiles.latents, len(plan.pieces)
        if size not in self._recordings:
            self._seen[size] = self._seen.get(size, 0) + 1
            if self._seen[size] < SIGHTINGS or len(self._recordings) == MOST_RECORDINGS:
                return coder.decode_tiles(plan)
            self._recordings[size] = _Recording()
        return self._recordings[size].run(coder, plan)
