"""Squared distances between two sets of long feature vectors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from priming.core.precision import full_precision

SLICE_VALUES = 2**25
"""Features are widened and centred this many values at a time, so a large map is never copied whole."""


def squared_distances(a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`|a_i - b_j|^2` as `[..., n, m]`, from `a [..., n, dim]` and `b [..., m, dim]`.

    The arithmetic is in `dtype` (or that of `a`, if wider) whatever autocast and TF32 are set to, and a
    common offset costs no accuracy. Distances too small for that arithmetic to resolve are exactly 0.
    Only `a` receives a gradient.
    """
    if a.ndim < 2 or b.ndim != a.ndim or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"Expected features [..., samples, dim] that differ only in samples, "
            f"not {list(a.shape)} and {list(b.shape)}."
        )
    return _SquaredDistances.apply(a, b.detach(), torch.promote_types(a.dtype, dtype))


def _centred_slices(a: Tensor, b: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    width = max(1, SLICE_VALUES // (a[..., 0].numel() + b[..., 0].numel()))
    for x, y in zip(a.split(width, -1), b.split(width, -1), strict=True):
        x, y = x.to(dtype, copy=True), y.to(dtype, copy=True)
        centre = x.mean(-2, keepdim=True)
        yield x.sub_(centre), y.sub_(centre)


class _SquaredDistances(torch.autograd.Function):
    """The Gram form. Autograd would keep the widened copies, and run the backward pass in TF32."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(a, b)
        norms = a.new_zeros((*a.shape[:-1], b.shape[-2]), dtype=dtype)
        gram = torch.zeros_like(norms)
        with full_precision(a.device):
            for x, y in _centred_slices(a, b, dtype):
                gram += x @ y.mT
                norms += x.square_().sum(-1).unsqueeze(-1) + y.square_().sum(-1).unsqueeze(-2)
        result = norms - 2 * gram
        return result.masked_fill_(result < 16 * torch.finfo(dtype).eps * norms, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        a, b = ctx.saved_tensors
        grad = 2 * grad
        with full_precision(a.device):
            parts = [
                x.mul_(grad.sum(-1, keepdim=True)).sub_(grad @ y).to(a.dtype)
                for x, y in _centred_slices(a, b, grad.dtype)
            ]
        return torch.cat(parts, -1), None, None
