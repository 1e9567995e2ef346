"""Answering requests so that a bad one fails alone.

Triton hands a model all the requests that waited together. A `Handler` answers them in turn. A `MergingHandler` checks
each one, and then runs those that are alike as one batch, which is much faster on a GPU.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from unspool.common.devices import Array
from unspool.serving.handlers.request import Request

Outputs: TypeAlias = dict[str, Array]
Answers: TypeAlias = Iterator[tuple[Request, Outputs | Exception]]

# Requests are run together until their results come to this.
MAX_MERGED_BYTES = 2**30


class Handler:
    def answer(self, request: Request) -> Outputs:
        raise NotImplementedError

    def answer_all(self, requests: Sequence[Request]) -> Answers:
        """Each request with its outputs or its error, in any order."""
        for request in requests:
            yield request, attempt(self.answer, request)

    def rest(self) -> None:
        """No request has come for a while, so what was kept for the next one can go."""


@dataclass
class Job:
    """A request that has been checked as far as it can be without running it."""

    request: Request
    result_bytes: int
    kind: Hashable = field(default=None, kw_only=True)  # Only jobs of one kind can share a batch.


SomeJob = TypeVar("SomeJob", bound=Job)


class MergingHandler(Handler, Generic[SomeJob]):
    def check(self, request: Request) -> SomeJob:
        raise NotImplementedError

    def run(self, jobs: list[SomeJob]) -> list[Any]:
        """A result for each job."""
        raise NotImplementedError

    def outputs(self, job: SomeJob, result: Any) -> Outputs:
        return result

    def answer(self, request: Request) -> Outputs:
        job = self.check(request)
        return self.outputs(job, *self.run([job]))

    def answer_all(self, requests: Sequence[Request]) -> Answers:
        kinds = defaultdict(list)
        for request in requests:
            try:
                job = self.check(request)
            except Exception as error:
                yield request, error
            else:
                kinds[job.kind].append(job)
        for jobs in kinds.values():
            for group in affordable_groups(jobs):
                yield from self.answer_together(group)

    def answer_together(self, jobs: list[SomeJob]) -> Answers:
        """If the batch fails, halve it until the failure belongs to one request."""
        try:
            results = self.run(jobs)
        except Exception as error:
            if len(jobs) == 1:
                yield jobs[0].request, error
                return
        else:
            for job, result in zip(jobs, results, strict=True):
                yield job.request, attempt(self.outputs, job, result)
            return
        yield from self.answer_together(jobs[: len(jobs) // 2])
        yield from self.answer_together(jobs[len(jobs) // 2 :])


def attempt(work: Callable[..., Outputs], *arguments: Any) -> Outputs | Exception:
    try:
        return work(*arguments)
    except Exception as error:
        return error


def split_rows(batches: Outputs, counts: Sequence[int]) -> list[Outputs]:
    """Each job's own rows of a batch's outputs."""
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [{name: rows[start:end] for name, rows in batches.items()} for start, end in ends]


def affordable_groups(jobs: Sequence[SomeJob]) -> Iterator[list[SomeJob]]:
    """Runs of jobs whose results may be held at once."""
    group: list[SomeJob] = []
    size = 0
    for job in jobs:
        if group and size + job.result_bytes > MAX_MERGED_BYTES:
            yield group
            group, size = [], 0
        group.append(job)
        size += job.result_bytes
    if group:
        yield group
