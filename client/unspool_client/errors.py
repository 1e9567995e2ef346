"""The client's errors. It also raises the built-in ConnectionError, TimeoutError and PermissionError."""


class InputError(ValueError):
    """The input cannot be used. The message names the source, the cause and the remedy."""

    code = "bad_input"


class ServerError(RuntimeError):
    """The server failed, through no fault of the input.

    `code` is "out_of_memory", "setup", "no_such_model", "process_died" or "internal".
    """

    def __init__(self, message: str, code: str = "internal") -> None:
        super().__init__(message)
        self.code = code


class TooLargeError(InputError):
    """The result does not fit in one response."""

    code = "result_too_large"

    def __init__(self, message: str, needed: int = 1, allowed: int = 1) -> None:
        super().__init__(message)
        self.needed = needed
        self.allowed = allowed

    @property
    def parts(self) -> int:
        return max(2, -(-self.needed // max(self.allowed, 1)))


class LostRegionError(ConnectionError):
    """The server does not know a shared-memory region, so it has restarted since the region was registered."""


class BusyError(ConnectionError):
    """The model's queue is full, so the request was not started."""
