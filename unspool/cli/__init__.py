"""The `unspool` command."""

import argparse
import sys
from collections.abc import Callable

from unspool.common.errors import InputError, SetupError
from unspool.common.outputs import FULL_DISK


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type for numbers above zero."""

    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def run_command(parser: argparse.ArgumentParser) -> None:
    """Run the chosen command, and report what the user can mend without a traceback."""
    args = parser.parse_args()
    try:
        args.run(args)
    except (InputError, SetupError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except OSError as error:
        remedy = ". Free some space, or move the output or TMPDIR to another disk." if error.errno in FULL_DISK else ""
        sys.exit(f"{parser.prog}: {error}{remedy}")
    except ModuleNotFoundError as error:
        extra = "train" if parser.prog == "unspool-export" else "server"
        sys.exit(f'{parser.prog}: {error.name} is not installed. Install Unspool with its "{extra}" extra.')
    except MemoryError as error:
        sys.exit(f"{parser.prog}: out of memory ({error}). Free some, or work on fewer or smaller images at once.")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    from unspool.cli import add_model, codec, pack, serving

    parser = argparse.ArgumentParser(prog="unspool", description="Encoded bytes in, model-ready tensors out.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serving, add_model, codec, pack):
        module.add_commands(commands)
    run_command(parser)
