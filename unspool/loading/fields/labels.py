"""Labels: a class's number, or a vector with an entry for each class."""

import json
from typing import Any, TypeAlias

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import NO_LABEL, DatasetError, Sample
from unspool.loading.fields.values import is_npy, read_npy

Label: TypeAlias = int | np.ndarray


def read_label(sample: Sample, field: str) -> Label:
    if field == "label" and not sample.labelled and sample.find(field) is None:
        return NO_LABEL
    value = sample.value(field)
    try:
        if (label := _parse(value)) is not None:
            return label
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise InputError(
        f"{sample.name} has the label {value!r:.60}. Store each label as one whole number, or as a list of numbers."
    )


def _parse(value: Any) -> Label | None:
    if isinstance(value, bytes):
        value = read_npy(value, "") if is_npy(value) else value.decode("utf-8-sig")
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("[") else int(value)
    if not isinstance(value, int):
        array = np.asarray(value)
        if array.ndim == 1 and array.size != 1:
            kind = array.dtype.kind if array.size else "i"
            return array.astype(np.float32 if kind == "f" else np.int64) if kind in "biuf" else None
        value = array.item()
    return int(value) if value == int(value) and abs(value) < 2**63 else None


class LabelReader:
    """Gives -1 only where the whole dataset has no labels, although its shards become known one by one."""

    def __init__(self, dataset: Dataset, field: str) -> None:
        self._dataset, self._field = dataset, field
        self._unlabelled: str | None = None  # a sample that has been given -1

    def __call__(self, sample: Sample) -> Label:
        sample.labelled |= self._dataset.labelled
        if sample.labelled and self._unlabelled:
            raise DatasetError(
                f"{self._unlabelled} has no label, but other shards have labels. Load the two kinds apart."
            )
        label = read_label(sample, self._field)
        if not sample.labelled and sample.find(self._field) is None:
            self._unlabelled = sample.name
        return label
