"""Squared distances between two sets of long feature vectors."""

from collections.abc import Iterator
from functools import reduce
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
    values = SLICE_VALUES if a.is_cpu else 4 * SLICE_VALUES  # On a GPU, each call costs more than its work.
    width = max(1, values * a.shape[-1] // max(1, a.numel() + b.numel()))
    for x, y in zip(a.split(width, -1), b.split(width, -1), strict=True) if width < a.shape[-1] else [(a, b)]:
        centre = x.mean(-2, keepdim=True, dtype=dtype)
        yield x - centre, (y - centre).to(dtype)


class _SquaredDistances(torch.autograd.Function):
    """The Gram form. Autograd would keep the widened copies, and run the backward pass in TF32."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(a, b)
        with full_precision(a.device):
            parts = [(x @ y.mT, _lengths(x) + _lengths(y).mT) for x, y in _centred_slices(a, b, dtype)]
        gram, norms = (reduce(torch.add, terms) for terms in zip(*parts, strict=True))
        result = norms.sub(gram, alpha=2)
        return result.masked_fill_(result < 16 * torch.finfo(dtype).eps * norms, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        a, b = ctx.saved_tensors
        grad = 2 * grad.reshape(-1, *grad.shape[-2:])
        totals, (x, y) = grad.sum(-1, keepdim=True), (z.reshape(-1, *z.shape[-2:]) for z in (a, b))
        with full_precision(a.device):
            slices = _centred_slices(x, y, grad.dtype)
            parts = [x.mul_(totals).baddbmm_(grad, y, alpha=-1).to(a.dtype) for x, y in slices]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).view(a.shape), None, None


def _lengths(x: Tensor) -> Tensor:
    """Squared. A CPU's `vector_norm` loses digits over long rows, and a GPU's saves a pass."""
    return (
        x.square().sum(-1, keepdim=True) if x.is_cpu else torch.linalg.vector_norm(x, 2, -1, True).square_()
    )
