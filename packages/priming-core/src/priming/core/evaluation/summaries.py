"""What is kept of a stream of images: each view's moments, and some features."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import progress
from priming.core.errors import UserError
from priming.core.evaluation.judges import View
from priming.core.features.encoders import Encoder
from priming.core.losses.frechet import MAX_DIM
from priming.core.pictures import to_bytes
from priming.core.precision import autocast, full_precision, has_fast_bf16

MAX_KEPT = 50_000
"""Precision, recall and the Inception Score are taken on at most this many samples."""


class Summary(NamedTuple):
    """The mean and the unbiased covariance of `count` features in fp64, and any that were kept."""

    count: int | None  # type: ignore[assignment]
    mean: Tensor
    covariance: Tensor
    features: Tensor | None


@torch.no_grad()
def extract(view: View, encoder: Encoder, images: Tensor) -> Tensor:
    """Features `[n, dim]` of images in [0, 1]."""
    with full_precision(images.device), autocast(images.device, view.bf16 and has_fast_bf16(images.device)):
        branches = encoder(to_bytes(images) / view.levels if view.levels else images)
    features = torch.cat([x.flatten(1).float() for x in branches.values()], 1)
    if features.shape[1] > MAX_DIM:
        raise UserError(f'evaluate.encoder gives over {MAX_DIM:,} features. Set readouts = ["mean"].')
    return features


def summarise(
    encoders: Mapping[View, Encoder], keep: set[View], batches: Iterable[Tensor], count: int, label: str
) -> dict[View, Summary]:
    """Of `count` images, of which `batches` are this process's share. Memory does not grow with the count."""
    chosen = np.sort(np.random.default_rng(0).choice(count, min(count, MAX_KEPT), replace=False))
    sums: dict[View, list[Tensor]] = {}
    start = distributed.share(count).start
    with progress(label, len(distributed.share(count))) as advance:
        for images in batches:
            first, last = np.searchsorted(chosen, [start, start + len(images)])
            for view, encoder in encoders.items():
                x = extract(view, encoder, images)
                if view not in sums:
                    dim = x.shape[1]
                    kept = x.new_zeros(len(chosen) * (view in keep), dim)
                    sums[view] = [x.new_zeros(dim).double(), x.new_zeros(dim, dim).double(), kept]
                total, second, kept = sums[view]
                total += x.double().sum(0)
                second.addmm_(x.double().T, x.double())
                if view in keep:
                    kept[first:last] = x[chosen[first:last] - start]
            start += len(images)
            advance(len(images))
    return {view: _finish(count, *map(distributed.total, parts)) for view, parts in sums.items()}


def _finish(count: int, total: Tensor, second: Tensor, kept: Tensor) -> Summary:
    if not second.isfinite().all():
        raise UserError("Some of the features are not finite, so there is no score.")
    covariance = (second - torch.outer(total, total) / count) / (count - 1)
    return Summary(count, total / count, covariance, kept if len(kept) else None)
