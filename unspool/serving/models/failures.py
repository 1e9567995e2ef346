"""Exceptions as Triton's error responses.

Triton carries only a status and a message. So a message ends in a code, such as [unspool:bad_input], by which a client
can tell errors apart. It comes last because clients of version 0.1.0 match the start.
"""

import re
import traceback
from typing import Any

import triton_python_backend_utils as triton

from unspool.common.errors import InputError, SetupError
from unspool.serving.handlers.request import TooLargeError

STATUSES = {
    "bad_input": "INVALID_ARG",
    "result_too_large": "INVALID_ARG",
    "busy": "UNAVAILABLE",
    "out_of_memory": "INTERNAL",
    "setup": "INTERNAL",
    "internal": "INTERNAL",
}
# Clients meet these in the ordinary course of things, and a line for each would flood the log.
UNLOGGED = ("result_too_large", "busy")


class BusyError(RuntimeError):
    """The server cannot take the request now; a client may try again."""


class LoggedError(RuntimeError):
    """Another of our models has failed, and has logged why. The arguments are its code and its message."""


def callee_error(model: str, message: str) -> Exception:
    if coded := re.fullmatch(r"(.*) \[unspool:(\w+)\]", message, re.DOTALL):
        return LoggedError("setup" if coded[2] == "bad_input" else coded[2], f"{model} failed: {coded[1]}")
    return (BusyError if "stopping" in message.lower() else SetupError)(f"{model} failed: {message}")


def explain(error: Exception) -> tuple[str, str]:
    """Its code, and the message for the caller."""
    if isinstance(error, LoggedError):
        return error.args
    for kind, code in (
        (TooLargeError, "result_too_large"),
        (InputError, "bad_input"),
        (BusyError, "busy"),
        (SetupError, "setup"),
    ):
        if isinstance(error, kind):
            return code, str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        remedy = "Send fewer or smaller files at a time, or serve fewer models (--models) or with a smaller --gpu-pool."
        return "out_of_memory", f"The server ran out of memory ({error}). {remedy}"
    return "internal", f"{type(error).__name__}: {error}. The server's log has the details."


def report(error: Exception, model: str, request_id: str) -> tuple[str, Any]:
    """Log the error, and return its code and its response."""
    code, message = explain(error)
    if code not in UNLOGGED and not isinstance(error, LoggedError):
        details = "".join(traceback.format_exception(error)) if code == "internal" else message
        triton.Logger.log_error(carriable(f"[request id: {request_id or 'none'}] {model}: {code}: {details}"))
    figures = f" {error.needed}>{error.allowed}" if isinstance(error, TooLargeError) else ""
    status = getattr(triton.TritonError, STATUSES[code])
    return code, triton.InferenceResponse(
        error=triton.TritonError(carriable(f"{message} [unspool:{code}{figures}]"), status)
    )


def carriable(text: str) -> str:
    """A message may quote bytes from a damaged file, and Triton can only carry UTF-8 without zeros."""
    return text.encode(errors="replace").decode().replace("\0", "?")
