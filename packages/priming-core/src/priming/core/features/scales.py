"""The one detached number that all of a branch's features are divided by."""

import copy
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from priming.core.features.encoders import Features
from priming.core.losses.distances import squared_distances

CALIBRATION_SAMPLES = 2000
CALIBRATION_CHUNK = 125
"""Pairs are formed within chunks of this size, since 2,000 large maps need not fit in memory together."""
FLOOR = 1e-6


class Calibration:
    """Each branch's median distance between distinct real samples: the median of the chunks' medians."""

    def __init__(self, medians: dict[str, list[float]] | None = None, seen: int = 0) -> None:
        self.medians, self.seen = copy.deepcopy(medians or {}), seen

    @torch.no_grad()
    def observe(self, real: Features) -> None:
        """Take in features `[samples, positions, dim]`, until 2,000 samples have been seen."""
        count = min(len(next(iter(real.values()))), CALIBRATION_SAMPLES - self.seen)
        if count < 2:
            return
        self.seen += count
        for name, features in real.items():
            for chunk in (
                features[:count].transpose(0, 1).tensor_split(math.ceil(count / CALIBRATION_CHUNK), 1)
            ):
                pairs = squared_distances(chunk, chunk).triu(1)
                # Duplicates and blank positions would drag the median to 0.
                if not pairs.is_meta and len(pairs := pairs[pairs > 0]):
                    self.medians.setdefault(name, []).append(pairs.median().sqrt().item())

    def scales(self) -> dict[str, float]:
        """A branch in which no two real samples have differed is left out."""
        return {name: max(statistics.median(values), FLOOR) for name, values in self.medians.items()}

    def state(self) -> dict[str, Any]:
        return {"medians": copy.deepcopy(self.medians), "seen": self.seen}


def pair_rms(
    generated: Features, real: Features, total: Callable[[Tensor], Tensor] = lambda x: x
) -> dict[str, Tensor]:
    """`sqrt(mean |g - r|^2 / 2 + mean |g - g'|^2 / 2)` over all groups; `total` adds other processes'.

    Features are `[groups, samples, positions, dim]`. References may stand in for the active samples g, whose
    distribution they share, so that the scale is known before any graph is built.
    """
    return root_means(generated, total(pair_sums(generated, real)))


@torch.no_grad()
def pair_sums(generated: Features, real: Features) -> Tensor:
    """`[branches, 2]`: the groups' squared scales added up, and their number. Those of other groups add."""
    sums = []
    for name, x in generated.items():
        (spread, mean), (real_spread, real_mean) = _spread(x), _spread(real[name])
        to_real = spread + real_spread + (mean - real_mean).square().sum(-1)
        count = x.shape[1]
        to_reference = 2 * spread * count / (count - 1) if count > 1 else to_real
        per_group = (to_real + to_reference).mean(-1) / 2
        sums.append(torch.stack([per_group.sum(), per_group.new_full((), len(per_group))]))
    return torch.stack(sums)


def root_means(branches: Iterable[str], sums: Tensor) -> dict[str, Tensor]:
    """The scales that `pair_sums` come to."""
    squares, groups = sums.unbind(1)
    return dict(zip(branches, (squares / groups).sqrt().clamp(min=FLOOR), strict=True))


def _spread(x: Tensor) -> tuple[Tensor, Tensor]:
    """The samples' mean squared distance from their mean, and that mean. `var_mean` is slow on this axis."""
    mean = x.mean(1, dtype=torch.float32)
    return (x - mean[:, None]).square_().sum(-1).mean(1), mean
