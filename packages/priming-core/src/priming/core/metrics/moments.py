"""Means and covariances of streams of features, and the Fréchet distance between two of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The mean `[dim]` and the second moment about zero `[dim, dim]` of `count` vectors, in fp64."""

    count: int  # type: ignore[assignment]
    mean: Tensor
    second: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Moments":
        """From `[..., dim]`, with all leading axes pooled."""
        x = features.reshape(-1, features.shape[-1]).double()
        return cls(len(x), x.mean(0), x.T @ x / len(x))

    def merge(self, new: "Moments", decay: float = 1) -> "Moments":
        """The moments of both sets, except that the old ones keep a share of at most `decay`."""
        count = self.count + new.count
        share = max(1 - decay, new.count / count)
        return Moments(count, self.mean.lerp(new.mean, share), self.second.lerp(new.second, share))

    def covariance(self, unbiased: bool = False) -> Tensor:
        biased = self.second - torch.outer(self.mean, self.mean)
        return biased * (self.count / (self.count - 1)) if unbiased else biased


def safe_root(x: Tensor, floor: float | Tensor = 0) -> Tensor:
    """The square root, with value and gradient 0 where `x <= floor`. NaN stays NaN."""
    zero = x <= floor
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def matrix_root(covariance: Tensor) -> Tensor:
    """The symmetric square root."""
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.clamp(min=0).sqrt()) @ vectors.T


def frechet_distance(mean: Tensor, covariance: Tensor, real_mean: Tensor, real_root: Tensor) -> Tensor:
    """`|m - m_r|^2 + tr(S + S_r - 2 (S_r^1/2 S S_r^1/2)^1/2)`, where `real_root` is `S_r^1/2`.

    Singular covariances give a finite value and gradient: eigenvalues at rounding level count as 0.
    """
    product = real_root @ covariance @ real_root
    # LAPACK raises on NaN. The trace below carries it to the result instead.
    values = torch.linalg.eigvalsh(((product + product.T) / 2).nan_to_num(0, 0, 0))
    overlap = safe_root(values, 8 * torch.finfo(values.dtype).eps * values.detach().abs().max()).sum()
    return (mean - real_mean).square().sum() + covariance.trace() + real_root.square().sum() - 2 * overlap
