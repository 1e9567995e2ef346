"""Reading many Python buffers and calling C from compiled code, by their addresses. The caller keeps them alive."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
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


@intrinsic
def _call(typing: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, given = ir.IntType(64), [builder.extract_value(values[1], place) for place in range(len(arguments))]
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(word, [word] * len(given)).as_pointer()), given)

    return numba.int64(numba.int64, arguments), generate


@jit
def call_at(address: int, arguments: tuple[Any, ...]) -> int:
    """For a C function whose arguments and result all take 64 bits."""
    return _call(address, arguments)  # type: ignore[call-arg]
