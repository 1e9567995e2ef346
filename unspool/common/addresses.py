"""Reading many Python buffers in one compiled call, by their addresses. The caller keeps the buffers alive."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from unspool.common.jit import jit


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.uint8)(numba.int64), generate


@jit
def bytes_at(address: int, count: int) -> np.ndarray:
    return numba.carray(_pointer(address), count)  # type: ignore[call-arg]
