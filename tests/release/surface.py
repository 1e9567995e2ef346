"""Describes the public names and flags of whichever Unspool is imported, as plain values."""

import argparse
import importlib
import inspect
import pkgutil
from unittest import mock

CLIENT_METHODS = ("reconstruct", "compress", "decompress", "read_tiffs", "read_frames", "inspect", "status", "close")
CALLABLES = (
    "unspool:Codec",
    *(f"unspool:Codec.{name}" for name in ("encode", "encode_batch", "decode", "decode_batch", "verify")),
    "unspool:read_tiffs",
    "unspool:read_frames",
    "unspool.video:frame_source",
    "unspool.video:describe_clip",
    "unspool.tiff:describe_tiff",
    "unspool.dali:neural_codec",
    "unspool.dali:register",
    "unspool.dali:ShardSource",
    "unspool.torch:Loader",
    *(f"unspool.torch:Loader.{name}" for name in ("set_epoch", "state_dict", "load_state_dict", "close")),
    "unspool.torch:load_image",
    "unspool.torch:is_image_file",
    "unspool_client:Client",
    "unspool_client:AsyncClient",
    *(f"unspool_client:{kind}.{name}" for kind in ("Client", "AsyncClient") for name in CLIENT_METHODS),
)
UNDOCUMENTED = {"unspool:Codec": {"synthesize"}}
COMMANDS = {"unspool": "unspool.cli", "unspool-client": "unspool_client.cli", "unspool-export": "unspool_export.cli"}


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, bool | int | float | None) else str(value)


def parameters(name):
    """Each parameter's kind, and its default if it has one, in order."""
    return {
        parameter.name: {"kind": parameter.kind.name}
        | ({} if parameter.default is parameter.empty else {"default": plain(parameter.default)})
        for parameter in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        if parameter.name not in UNDOCUMENTED.get(name, ())
    }


class Parsed(BaseException):
    """Carries a command's parser out of its `main`."""


def parser_of(command):
    def capture(parser, *_):
        raise Parsed(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", capture):
            importlib.import_module(COMMANDS[command]).main()
    except Parsed as parsed:
        return parsed.args[0]


def flags(parser, name):
    """{"unspool pack": {"--quality": ..., "positional 0": ...}} for a command and each of its verbs."""
    found, positionals = {name: {}}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, subparser in action.choices.items():
                found |= flags(subparser, f"{name} {verb}")
            continue
        facts = {"nargs": action.nargs, "required": action.required, "choices": plain(action.choices)}
        for flag in action.option_strings or [f"positional {positionals}"]:
            found[name][flag] = {fact: value for fact, value in facts.items() if value not in (None, False)}
        positionals += not action.option_strings
    return found
