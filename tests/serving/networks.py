"""Networks to give to `unspool add-model`."""

import argparse
import warnings

import onnx

from unspool.cli.add_model import add_commands


def add_model(graph, output, *flags):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    args = parser.parse_args(["add-model", str(graph), f"--output={output}", *map(str, flags)])
    args.run(args)


def written(path, signature, body="y = Identity(x)"):
    """A graph in ONNX's own notation."""
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'), path)
    return path


def exported(path, network, shape, output, free_axes=()):
    import torch

    axes = {0: "batch"} | {axis: f"side{axis}" for axis in free_axes}
    names = {"input_names": ["x"], "output_names": [output], "dynamic_axes": {"x": axes, output: axes}}
    with warnings.catch_warnings(action="ignore"):  # The newer exporter takes ten times as long.
        torch.onnx.export(network.eval(), (torch.zeros(shape),), path, dynamo=False, **names)
    return path
