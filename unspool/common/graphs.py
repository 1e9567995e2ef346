"""CUDA graphs whose kernels run strictly one after another.

On Hopper and later, TensorRT lets a kernel start while the one before it is finishing. Some of TensorRT-RTX's kernels
then read an operand too early, and the encoder's latents change from run to run, most of all on a shared GPU.
"""

import weakref
from collections.abc import Callable
from typing import Any

import cupy
from cuda.bindings import driver

from unspool.common.driver import call_cuda
from unspool.common.forks import HomeProcess


def _with_edge_data(function: str, *arguments: Any) -> list[Any]:
    """CUDA 12 has these under a second name."""
    return call_cuda(f"{function}_v2" if hasattr(driver, f"{function}_v2") else function, *arguments)


class SerialGraph:
    def __init__(self, enqueue: Callable[[], None]) -> None:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            # Through the driver, because CuPy 13 destroys a graph as soon as it has captured it.
            call_cuda("cuStreamBeginCapture", stream.ptr, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                enqueue()
            finally:
                [graph] = call_cuda("cuStreamEndCapture", stream.ptr)
        count = _with_edge_data("cuGraphGetEdges", graph)[-1]
        for before, after, edge in zip(*_with_edge_data("cuGraphGetEdges", graph, count)[:3], strict=True):
            if edge.type or edge.from_port:
                _with_edge_data("cuGraphRemoveDependencies", graph, [before], [after], [edge], 1)
                _with_edge_data("cuGraphAddDependencies", graph, [before], [after], [driver.CUgraphEdgeData()], 1)
        [self._runnable] = call_cuda("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, _destroy, self._runnable, graph, HomeProcess()).atexit = False

    def launch(self) -> None:
        """On the current stream."""
        call_cuda("cuGraphLaunch", self._runnable, cupy.cuda.get_current_stream().ptr)


def _destroy(runnable: Any, graph: Any, home: HomeProcess) -> None:
    if home.is_current:
        driver.cuGraphExecDestroy(runnable)
        driver.cuGraphDestroy(graph)
