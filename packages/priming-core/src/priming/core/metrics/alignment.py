"""Jacobian alignment: how much more features respond along the directions that a loss asks for.

For the features' Jacobian J in the parameters, `[dim, parameters]`, and an orthonormal basis U `[dim, rank]`,
`A = (dim / rank) |J^T U|^2 / |J|^2`. A random subspace gives 1.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

INSIDE, ANYWHERE = 2, 4
"""Random directions for each sample: within the basis, and in the whole space."""


def principal_directions(vectors: Tensor, rank: int) -> Tensor:
    """An uncentred PCA basis `[at most rank, dim]` of `vectors [n, dim]`, by way of their Gram matrix."""
    values, mixes = torch.linalg.eigh((vectors @ vectors.T).double())
    kept = mixes[:, values > 1e-6 * values[-1]][:, -rank:]
    return F.normalize(kept.T.to(vectors.dtype) @ vectors)


def responses(
    features: Tensor, parameters: Sequence[Tensor], basis: Tensor, generator: torch.Generator
) -> Tensor:
    """Estimates of `|J^T U|^2 / rank` and `|J|^2 / dim`, summed over the samples of `features [n, dim]`.

    Each sample has its own directions. The cross terms of a backward pass through all of them have mean 0.
    """

    def response(directions: Tensor) -> Tensor:
        gradients = torch.autograd.grad(
            features, parameters, directions, retain_graph=True, allow_unused=True
        )
        return torch.nn.utils.get_total_norm([g for g in gradients if g is not None]).square()

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=features.device)

    inside = [response(F.normalize(normal(len(features), len(basis)).sign() @ basis)) for _ in range(INSIDE)]
    anywhere = [response(F.normalize(normal(*features.shape))) for _ in range(ANYWHERE)]
    return torch.stack([torch.stack(inside).mean(), torch.stack(anywhere).mean()])
