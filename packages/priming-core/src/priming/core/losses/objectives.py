"""Objectives of the form `D(active, real) - D(active, sg[reference])`.

The second term pushes samples apart. The gradient is that of the divergence `D(q,p) - D(q,q)/2 - D(p,p)/2`,
but the value is a surrogate and may be negative. With no reference set, each active sample has the other
active samples as its references.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, field_serializer, field_validator
from torch import Tensor

from priming.core.errors import UserError
from priming.core.losses.distances import squared_distances
from priming.core.losses.exact import exact_plan
from priming.core.losses.solver import Transport, sinkhorn
from priming.core.metrics.moments import safe_root
from priming.core.settings import Settings


class Matched(NamedTuple):
    """A loss, and detached scalars that describe how it came about."""

    loss: Tensor
    stats: dict[str, Tensor]


class PairObjective(Settings):
    """An objective that needs only the distances between samples. A subclass defines `discrepancy`."""

    gram_dtype: ClassVar[torch.dtype] = torch.float32
    """The precision that the distances need."""

    @abstractmethod
    def discrepancy(self, squared: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """`D` as `[...]` from squared distances `[..., n, m]`, and any diagnostics, also `[...]`."""

    def __call__(self, active: Tensor, reference: Tensor | None, real: Tensor) -> Matched:
        """Match scaled features `[..., samples, dim]`, and take the mean over the leading axes."""
        return self.combine(self.distances(active, real), self.distances(active, reference))

    def distances(self, active: Tensor, other: Tensor | None, scale: float | Tensor = 1) -> Tensor:
        """Squared and scaled, to the samples of `other` or else to the other samples of `active`."""
        if other is not None:
            return squared_distances(active, other, self.gram_dtype) / scale**2
        if active.shape[-2] < 2:
            raise UserError("Without reference samples, a group needs at least 2 active samples.")
        return self.without_self(self.distances(active, active, scale))

    def without_self(self, squared: Tensor) -> Tensor:
        """Keep a set's samples `[..., n, n]` from meeting themselves. Here, each row loses that entry."""
        n = squared.shape[-1]
        return (
            squared.flatten(-2)[..., 1:]
            .unflatten(-1, (n - 1, n + 1))[..., :n]
            .reshape(*squared.shape[:-1], -1)
        )

    def discrepancies(self, to_real: Tensor, to_reference: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
        return [self.discrepancy(to_real), self.discrepancy(to_reference)]

    def combine(self, to_real: Tensor, to_reference: Tensor, weights: Tensor | None = None) -> Matched:
        """The loss from squared distances: the mean over problems, or their sum under `weights [...]`."""
        (attraction, first), (repulsion, second) = self.discrepancies(to_real, to_reference)
        attraction, repulsion = (
            term.mean() if weights is None else (weights * term).sum() for term in (attraction, repulsion)
        )
        stats = {name: (first[name].mean() + second[name].mean()) / 2 for name in first}
        stats |= {"attraction": attraction.detach(), "repulsion": repulsion.detach()}
        return Matched(attraction - repulsion, stats)


class OptimalTransport(PairObjective):
    """`D = sum_ij sg[P_ij] |a_i - b_j|^2 / 2`, where P is a weighted mix of entropic plans.

    `epsilon` is one value, or weights by value; the weights are divided by their sum. 0 is exact transport.
    The stats give the solver's mean `marginal_error`, and the share of problems left `unconverged`.
    """

    kind: Literal["ot"] = "ot"
    epsilon: dict[NonNegativeFloat, PositiveFloat] = Field(default={0.001: 0.75, 0.01: 0.25}, min_length=1)
    tolerance: PositiveFloat = 1e-6

    @field_validator("epsilon", mode="before")
    @classmethod
    def _from_number_or_pairs(cls, value: Any) -> Any:
        if isinstance(value, list):
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
                raise ValueError("give one number, or pairs such as [[0.001, 0.75], [0.01, 0.25]]")
            return dict(value)
        return {value: 1} if isinstance(value, int | float) else value

    @field_serializer("epsilon")
    def _to_pairs(self, value: dict[float, float]) -> list[list[float]]:
        return [list(pair) for pair in value.items()]  # A TOML key cannot be a number.

    def without_self(self, squared: Tensor) -> Tensor:
        """A plan needs its columns in place, so staying put is priced at 40 epsilons over any detour."""
        price = 2 * squared.detach().amax((-2, -1), keepdim=True) + 80 * max(self.epsilon)
        return torch.where(
            torch.eye(squared.shape[-1], dtype=torch.bool, device=price.device), price, squared
        )

    def discrepancies(self, to_real: Tensor, to_reference: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """A GPU solves one large batch as fast as a small one. Repeating every column leaves D as it is."""
        times, rest = divmod(to_real.shape[-1], to_reference.shape[-1])
        if rest or not to_real.is_cuda:
            return super().discrepancies(to_real, to_reference)
        value, stats = self.discrepancy(torch.stack([to_real, to_reference.tile(times)]))
        return [(value[side], {name: x[side] for name, x in stats.items()}) for side in range(2)]

    def discrepancy(self, squared: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        cost = squared / 2
        plan = torch.zeros_like(cost)
        error, unconverged = cost.new_zeros(cost.shape[:-2]), cost.new_zeros(cost.shape[:-2])
        solutions = self._solve(cost.detach())
        for epsilon, weight in self.epsilon.items():
            if epsilon == 0:
                plan += weight * exact_plan(cost)
                continue
            solved = solutions[epsilon]
            plan += weight * solved.plan
            error = torch.maximum(error, solved.marginal_error)
            unconverged += ~solved.converged / len(self.epsilon)
        value = (plan * cost).sum((-2, -1)) / sum(self.epsilon.values())
        return value, {"marginal_error": error, "unconverged": unconverged}

    def _solve(self, cost: Tensor) -> dict[float, Transport]:
        """For each positive epsilon. A GPU takes them as one batch, as only `cost / epsilon` matters."""
        epsilons = [epsilon for epsilon in self.epsilon if epsilon]
        if len(epsilons) < 2 or not cost.is_cuda:
            return {epsilon: sinkhorn(cost, epsilon, self.tolerance) for epsilon in epsilons}
        solved = sinkhorn(torch.stack([cost / epsilon for epsilon in epsilons]), 1, self.tolerance)
        return {epsilon: Transport(*(x[i] for x in solved)) for i, epsilon in enumerate(epsilons)}


class Energy(PairObjective):
    """Energy MMD: `D = mean_ij |a_i - b_j|`. A pair that coincides adds no gradient."""

    kind: Literal["energy"] = "energy"
    gram_dtype = torch.float64  # The root magnifies the Gram form's rounding of small distances.

    def discrepancy(self, squared: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return safe_root(squared).mean((-2, -1)), {}


class Laplacian(PairObjective):
    """Laplacian MMD: `D = -mean_ij exp(-|a_i - b_j|)`. A pair that coincides adds no gradient."""

    kind: Literal["laplacian"] = "laplacian"
    gram_dtype = torch.float64

    def discrepancy(self, squared: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return -(-safe_root(squared)).exp().mean((-2, -1)), {}
