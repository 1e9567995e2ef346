"""Exceptions as Triton's error responses."""

import traceback
from typing import Any

import triton_python_backend_utils as triton

from unspool.common.errors import InputError, SetupError


class BusyError(RuntimeError):
    """The server cannot take the request now; a client may try again."""


def error_response(error: Exception) -> Any:
    codes = triton.TritonError
    if isinstance(error, InputError):
        message, code = str(error), codes.INVALID_ARG
    elif isinstance(error, BusyError):
        message, code = str(error), codes.UNAVAILABLE
    elif isinstance(error, SetupError):
        message, code = str(error), codes.INTERNAL
    elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        remedy = "Send fewer or smaller files at a time, or serve fewer models (--models) or with a smaller --gpu-pool."
        message, code = f"The server ran out of memory ({error}). {remedy}", codes.INTERNAL
    else:
        triton.Logger.log_error("".join(traceback.format_exception(error)))
        message, code = f"{type(error).__name__}: {error}. The server's log has the details.", codes.INTERNAL
    # A message may quote bytes from a damaged file, and Triton can only carry UTF-8.
    return triton.InferenceResponse(error=triton.TritonError(message.encode(errors="replace").decode(), code))
