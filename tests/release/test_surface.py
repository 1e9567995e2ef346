"""A program written against the release still runs. Later versions may add what is optional, and nothing else."""

import json
import pkgutil

import pytest

from tests.release import surface
from tests.release.stored import RECORDED

SIGNATURES = json.loads((RECORDED / "signatures.json").read_text())
FLAGS = json.loads((RECORDED / "flags.json").read_text())


def positional(parameters):
    return [name for name, facts in parameters.items() if facts["kind"].startswith("POSITIONAL")]


@pytest.mark.parametrize("name", SIGNATURES)
def test_calls_still_bind(name):
    then, now = SIGNATURES[name], surface.parameters(name)
    assert positional(now)[: len(positional(then))] == positional(then)
    for parameter, facts in then.items():
        assert now[parameter]["kind"] in (facts["kind"], "POSITIONAL_OR_KEYWORD"), parameter
        if "default" in facts:
            assert now[parameter]["default"] == facts["default"], parameter
    for parameter in now.keys() - then.keys():
        assert "default" in now[parameter] or now[parameter]["kind"].startswith("VAR"), f"{parameter} is required"


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_command_lines_still_parse(command):
    current = surface.flags(surface.parser_of(command), command)
    for verb in (verb for verb in FLAGS if verb.split()[0] == command):
        for flag, then in FLAGS[verb].items():
            now = current[verb][flag]
            assert now.get("nargs") == then.get("nargs"), (verb, flag)
            assert "choices" not in now or set(now["choices"]) >= set(then["choices"]), (verb, flag)
        required = {flag for flag, facts in current[verb].items() if facts.get("required")}
        assert required <= {flag for flag, facts in FLAGS[verb].items() if facts.get("required")}, verb


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("unspool:InputError", ValueError),
        ("unspool:SetupError", RuntimeError),
        ("unspool_client:InputError", ValueError),
        ("unspool_client:ServerError", Exception),
    ],
)
def test_errors_are_still_caught(name, base):
    assert issubclass(pkgutil.resolve_name(name), base)
