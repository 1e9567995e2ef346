"""The inputs of a serialized DALI pipeline.

DALI's Python API cannot list them, so this reads the protobuf message by the field numbers of DALI's dali.proto.
pyproject.toml pins DALI's version, and a test fails if another one numbers them differently.
"""

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from nvidia.dali import types

PIPELINE_OPERATORS = 5
OPERATOR_SCHEMA, OPERATOR_ARGUMENTS, OPERATOR_NAME = 1, 4, 5
ARGUMENT_NAME, ARGUMENT_INTEGERS = 1, 4


def external_sources(serialized: bytes) -> dict[str, tuple[Any, int | None]]:
    """Each input's declared type and rank."""
    sources = {}
    for operator in map(fields, fields(serialized)[PIPELINE_OPERATORS]):
        if operator[OPERATOR_SCHEMA] in ([b"ExternalSource"], [b"_ExternalSource"]):
            arguments = map(fields, operator[OPERATOR_ARGUMENTS])
            values = {each[ARGUMENT_NAME][0]: each[ARGUMENT_INTEGERS] for each in arguments}
            dtype, rank = (next(iter(values.get(key, [])), None) for key in (b"dtype", b"ndim"))
            sources[operator[OPERATOR_NAME][0].decode()] = (None if dtype is None else types.DALIDataType(dtype), rank)
    return sources


def fields(message: bytes) -> dict[int, list[Any]]:
    found = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        found[field.field_number].append(field.data)
    return found
