"""The errors that Unspool raises on purpose."""


class InputError(ValueError):
    """The input cannot be used. The message names the source, the cause and the remedy."""


class SetupError(RuntimeError):
    """The machine or the installation cannot do what was asked. The message says what to change."""
