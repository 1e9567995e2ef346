"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient covariance.

This one exists because no packaged version fits in a CUDA graph. Its step has no host logic, and the
eigendecompositions run on the CPU while the GPU goes on training.
"""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor, nn

MOMENTUM, VARIANCE_DECAY, COVARIANCE_DECAY = 0.95, 0.99, 0.96
WEIGHT_DECAY = 0.02
VECTOR_RATE = 2.0  # Biases and gains are larger than weights, so they take larger steps.


def _rotate(stack: Tensor, bases: list[Tensor]) -> Tensor:
    """Express a [weights, outputs, taps, inputs] stack in one basis for each of its last three axes."""
    count, outputs, taps, inputs = stack.shape
    rotated = bases[0].mT @ stack.reshape(count, outputs, -1)
    rotated = (rotated.view(count, -1, inputs) @ bases[2]).view(stack.shape)
    return rotated if taps == 1 else bases[1].mT[:, None] @ rotated


def _eigenvectors(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    return torch.linalg.eigh(scaled + 1e-7 * torch.eye(scaled.shape[-1])).eigenvectors


class _Stack:
    """Convolution weights of one shape, updated together."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        outputs, inputs, size, _ = weights[0].shape
        self.gradient = weights[0].new_zeros(len(weights), outputs, size * size, inputs)
        self.mean, self.variance = torch.zeros_like(self.gradient), torch.zeros_like(self.gradient)
        sides = self.gradient.shape[1:]
        self.bases = [torch.eye(side, device=self.mean.device).repeat(len(weights), 1, 1) for side in sides]
        self.covariances = [torch.zeros_like(basis) for basis in self.bases]
        self.stream = torch.cuda.Stream() if self.mean.is_cuda else None

    def unstacked(self, stack: Tensor) -> list[Tensor]:
        return list(stack.unflatten(2, self.weights[0].shape[2:]).permute(0, 1, 4, 2, 3))

    def step(self, gradients: list[Tensor], factor: Tensor, rate: Tensor, shrink: Tensor) -> None:
        torch._foreach_copy_(self.unstacked(self.gradient), gradients)
        self.gradient.mul_(factor).nan_to_num_(0, 0, 0)
        direction = _adam(_rotate(self.gradient, self.bases), self.mean, self.variance)
        update = _rotate(direction, [basis.mT for basis in self.bases]) * rate
        torch._foreach_mul_(self.weights, shrink)  # type: ignore[arg-type]
        torch._foreach_sub_(self.weights, self.unstacked(update))  # type: ignore[arg-type]

    def observe(self) -> None:
        for axis, covariance in enumerate(self.covariances, 1):
            if covariance.shape[-1] > 1:
                rows = self.gradient.movedim(axis, 1).flatten(2)
                covariance.baddbmm_(rows, rows.mT, beta=COVARIANCE_DECAY)

    def adopt(self, bases: list[Tensor]) -> None:
        changes = [old.mT @ new for old, new in zip(self.bases, bases, strict=True)]
        self.mean.copy_(_rotate(self.mean, changes))
        self.variance.copy_(_rotate(self.variance, [change.square() for change in changes]))
        torch._foreach_copy_(self.bases, bases)


def _adam(gradient: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    mean.lerp_(gradient, 1 - MOMENTUM)
    variance.mul_(VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - VARIANCE_DECAY)
    return mean / variance.sqrt().add_(1e-12)


class Soap:
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        by_shape = defaultdict(list)
        for weight in self.parameters:
            if weight.ndim == 4:
                by_shape[weight.shape].append(weight)
        self.groups = [_Stack(weights) for weights in by_shape.values()]
        self.vectors = [vector for vector in self.parameters if vector.ndim != 4]
        self.mean = self.vectors[0].new_zeros(sum(vector.numel() for vector in self.vectors))
        self.variance = torch.zeros_like(self.mean)
        self.rate = self.mean.new_zeros(())
        self.usual_norm = self.mean.new_full((), 1e4)
        self._workers = ThreadPoolExecutor(6)
        self._pending: list[list[Future[Tensor]]] = []

    @torch.no_grad()
    def step(self, loss_gradients: Iterable[Tensor]) -> None:
        """Apply the gradients, clipped to twice their usual norm. One that overflowed counts as zero."""
        gradients = dict(zip(self.parameters, loss_gradients, strict=True))
        norm = torch.stack(torch._foreach_norm(list(gradients.values()))).norm().nan_to_num(torch.inf, torch.inf)
        clipped = torch.minimum(norm, 2 * self.usual_norm)
        factor, shrink = clipped / norm, 1 - WEIGHT_DECAY * self.rate
        self.usual_norm.lerp_(clipped, 0.05)

        # Each group's kernels are too small to fill the GPU, so the groups run side by side.
        for group in self.groups:
            if group.stream:
                group.stream.wait_stream(torch.cuda.current_stream())
            with group.stream or nullcontext():
                group.step([gradients[weight] for weight in group.weights], factor, self.rate, shrink)
        flat = (torch.cat([gradients[vector].flatten() for vector in self.vectors]) * factor).nan_to_num(0, 0, 0)
        update = _adam(flat, self.mean, self.variance) * (VECTOR_RATE * self.rate)
        parts = update.split([vector.numel() for vector in self.vectors])
        torch._foreach_sub_([vector.view(-1) for vector in self.vectors], parts)
        for group in self.groups:
            if group.stream:
                torch.cuda.current_stream().wait_stream(group.stream)

    @torch.no_grad()
    def observe(self) -> None:
        """Add the last step's gradients to the covariances."""
        for group in self.groups:
            group.observe()

    @torch.no_grad()
    def refresh(self, *, wait: bool) -> None:
        """Start new eigendecompositions if none is running, and adopt them if they are done or if asked to wait."""
        if not self._pending:
            self._pending = [
                [
                    self._workers.submit(_eigenvectors, covariance.to("cpu", copy=True))
                    for covariance in group.covariances
                ]
                for group in self.groups
            ]
        if wait or all(future.done() for futures in self._pending for future in futures):
            for group, futures in zip(self.groups, self._pending, strict=True):
                group.adopt([future.result().to(self.mean.device) for future in futures])
            self._pending = []

    def state(self) -> list[Tensor]:
        """Every tensor that a resumed run needs, in a fixed order."""
        tensors = [self.mean, self.variance, self.usual_norm]
        for group in self.groups:
            tensors += [group.mean, group.variance, *group.bases, *group.covariances]
        return tensors

    @torch.no_grad()
    def take_over(self, other: "Soap") -> None:
        """Copy the state of an optimizer of some of the same parameters."""
        theirs = other._by_parameter()
        for parameter, tensors in self._by_parameter().items():
            if parameter in theirs:
                torch._foreach_copy_(tensors, theirs[parameter])
        self.usual_norm.copy_(other.usual_norm)

    def _by_parameter(self) -> dict[Tensor, list[Tensor]]:
        sizes = [vector.numel() for vector in self.vectors]
        parts = zip(self.vectors, self.mean.split(sizes), self.variance.split(sizes), strict=True)
        found: dict[Tensor, list[Tensor]] = {vector: moments for vector, *moments in parts}
        for group in self.groups:
            stacks = (group.mean, group.variance, *group.bases, *group.covariances)
            found |= {weight: [stack[number] for stack in stacks] for number, weight in enumerate(group.weights)}
        return found
