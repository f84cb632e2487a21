"""A batched, second-order solver for small entropic transport problems with uniform marginals.

The plan is `2^logits`, where `logits = f_i + g_j - cost_ij / (epsilon ln 2)`; base 2 because `exp2` is the
cheapest exponential. Potentials are folded into the fp64 logits as they are found. The entries that carry
mass then stay near 0 at any cost scale, so everything else can run in fp32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from priming.core.precision import full_precision

START_RANGE = 8
"""Annealing starts at the epsilon where the costs span this many epsilons."""
SCALING_RANGE = 4096
"""Past this span, scaling rounds alone fall behind the annealing, and each level ends with Newton steps."""
ROUNDS = 10
"""Scaling rounds a level; the last level has twice as many."""
RELAXATION = 1.7
"""Over-relaxation of the scaling rounds (Thibault et al., 2021). It halves the number of Newton steps."""
FLOOR = -60
"""Logits are raised to this before `exp2`, so that no product of two entries is a slow denormal."""
CPU_BLOCK = 2**20
"""A CPU solves this many cost entries at a time, to stay in its cache."""


class Transport(NamedTuple):
    """Solved problems. `plan` is `[..., n, m]`, and the other fields are `[...]`."""

    plan: Tensor
    marginal_error: Tensor
    """The largest absolute error of a row or column sum."""
    iterations: Tensor
    """Newton steps taken at the final epsilon."""
    converged: Tensor
    """Whether `marginal_error` is within the tolerance. A problem with a NaN cost never is."""


@torch.no_grad()
def sinkhorn(cost: Tensor, epsilon: float, tolerance: float = 1e-6, max_iterations: int = 100) -> Transport:
    """Minimise `<P, cost> - epsilon * entropy(P)` over plans whose rows sum to 1/n and columns to 1/m.

    `cost` is `[..., n, m]`. The plan has no gradient; it is fp64 for fp64 costs and fp32 otherwise.
    """
    if cost.ndim < 2 or 0 in cost.shape[-2:]:
        raise ValueError(f"cost must be [..., n, m] with n and m at least 1, not {list(cost.shape)}.")
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be positive and finite, not {epsilon}.")
    *batch, n, m = cost.shape
    if n > m:  # Newton's system has one unknown a row.
        solved = sinkhorn(cost.mT, epsilon, tolerance, max_iterations)
        return solved._replace(plan=solved.plan.mT)

    result = torch.promote_types(cost.dtype, torch.float32)
    # fp32 cannot resolve a row's mass of 1/n to much better than one part in 10^5.
    work = result if n * tolerance >= 1e-5 else torch.float64
    blocks = cost.reshape(-1, n, m).split(max(1, CPU_BLOCK // (n * m) if cost.is_cpu else math.prod(batch)))
    with full_precision(cost.device):
        parts = [_solve(block, epsilon, tolerance, max_iterations, work) for block in blocks]
    plan = torch.cat([plan for plan, _ in parts]).to(result).view(*batch, n, m)
    iterations = torch.cat([steps for _, steps in parts]).view(batch)
    error = torch.maximum((plan.sum(-1) - 1 / n).abs().amax(-1), (plan.sum(-2) - 1 / m).abs().amax(-1))
    return Transport(plan, error, iterations, error <= tolerance)


def _solve(
    cost: Tensor, epsilon: float, tolerance: float, max_iterations: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Halve epsilon down to its value, carrying the potentials along, and finish with Newton's method."""
    count, n, m = cost.shape
    if n > 1 and cost.is_meta:  # For `plan`, the usual work: 150 products with a vector, and two Hessians.
        cost.new_empty(count, 150 + 2 * n, n).bmm(cost)
    if n == 1 or count == 0 or cost.is_meta:
        return 0 * cost.to(dtype) + 1 / m, cost.new_zeros(count, dtype=torch.long)
    logits = cost.to(torch.float64, copy=True, memory_format=torch.contiguous_format).neg_()
    logits -= logits.amax(2, keepdim=True)
    logits -= logits.amax(1, keepdim=True)
    span = -logits.nan_to_num(0, 0, 0).min().item() / epsilon
    levels = math.ceil(math.log2(max(span / START_RANGE, 1)))
    logits /= epsilon * math.log(2) * 2**levels
    for level in range(levels, 0, -1):
        _scale(logits, ROUNDS, dtype)
        if span / 2**level > SCALING_RANGE / 2:
            _newton(logits, 1e-4 / n, max_iterations, dtype)
        logits *= 2
    _scale(logits, 2 * ROUNDS, dtype)
    # Aim well inside the tolerance: a badly conditioned plan moves far for a small change of marginals.
    return _newton(logits, tolerance / 4, max_iterations, dtype)


def _kernel(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.to(dtype, copy=True).clamp_(min=FLOOR).exp2_()


def _scale(logits: Tensor, rounds: int, dtype: torch.dtype) -> None:
    """Sinkhorn's rounds as vector-matrix products, in place. Each column of `2^logits` ends with mass 1."""
    _, n, m = logits.shape
    kernel = _kernel(logits, dtype)
    u = (m / n) / kernel.sum(2)[:, None]
    v = 1 / (u @ kernel)
    for _ in range(rounds - 1):
        u *= (v @ kernel.mT).mul_(u).mul_(n / m).log2_().mul_(-RELAXATION).exp2_()
        v *= (u @ kernel).mul_(v).log2_().mul_(-RELAXATION).exp2_()
    logits += u.log2().mT.double()
    logits -= (u @ kernel).log2_().double()


def _newton(logits: Tensor, target: float, max_iterations: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Newton's method on the row potential, in place, with the columns normalised exactly.

    Returns the plans and their step counts. A problem leaves the batch once it has converged.
    """
    count, n, m = logits.shape
    plans = torch.empty_like(logits, dtype=dtype)
    steps = logits.new_zeros(count, dtype=torch.long)
    left, current = torch.arange(count, device=logits.device), logits
    move, radius = plans.new_zeros(count, n), plans.new_full((count, 1), 2)
    for step in range(max_iterations + 1):
        plan = _kernel(current, dtype)
        columns = plan.sum(1, keepdim=True)
        plan /= m * columns
        current -= columns.log2_().double()
        rows = plan.sum(2)
        error = (rows - 1 / n).abs().amax(1)
        going = (error > target) & (step < max_iterations)
        if not going.all():
            done, kept = (~going).nonzero()[:, 0], going.nonzero()[:, 0]
            plans.index_copy_(0, left[done], plan.index_select(0, done))
            logits.index_copy_(0, left[done], current.index_select(0, done))
            steps.index_fill_(0, left[done], step)
            if not len(kept):
                break
            left, current, plan, rows, error, move, radius = (
                x.index_select(0, kept) for x in (left, current, plan, rows, error, move, radius)
            )
        # The Hessian is singular along a common shift, and wherever the plan falls into separate parts.
        ridge = 0.1 * error[:, None] + 8 * torch.finfo(dtype).eps / n
        hessian = (plan @ plan.mT).mul_(-m)
        hessian.diagonal(dim1=1, dim2=2).add_(rows + ridge)
        factor, _ = torch.linalg.cholesky_ex(hessian.mT)
        # The quadratic model holds for about two epsilons. Trust it less after a step that overshot, which
        # ends cycles, and more after one that fell short, which crosses the flat stretches between clusters.
        gradient = 1 / n - rows
        overshot = (gradient * move).sum(1, keepdim=True) < 0
        radius = torch.where(overshot, radius / 2, radius * 1.25).clamp_(0.5, 10)
        move = torch.cholesky_solve(gradient[:, :, None], factor)[:, :, 0]
        move *= (radius / move.abs().amax(1, keepdim=True)).clamp_(max=1)
        current += (move / math.log(2)).double()[:, :, None]
    return plans, steps
