"""The one detached number that all of a branch's features are divided by."""

import copy
import math
import statistics
from collections.abc import Callable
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


@torch.no_grad()
def pair_rms(
    reference: Features, real: Features, total: Callable[[Tensor], Tensor] = lambda x: x
) -> dict[str, Tensor]:
    """`sqrt(mean |g - r|^2 / 2 + mean |g - g'|^2 / 2)` over all groups; `total` adds other processes'.

    Features are `[groups, samples, positions, dim]`. References stand in for the active samples g, whose
    distribution they share, so the scale is known before any graph is built.
    """
    sums = []
    for name, generated in reference.items():
        spread, mean = torch.var_mean(generated.float(), 1, correction=0)
        real_spread, real_mean = torch.var_mean(real[name].float(), 1, correction=0)
        to_real = spread + real_spread + (mean - real_mean).square()
        count = generated.shape[1]
        to_reference = 2 * spread * count / (count - 1) if count > 1 else to_real
        per_group = (to_real + to_reference).sum(-1).mean(-1) / 2
        sums.append(torch.stack([per_group.sum(), per_group.new_full((), len(per_group))]))
    squares, groups = total(torch.stack(sums)).unbind(1)
    return dict(zip(reference, (squares / groups).sqrt().clamp(min=FLOOR), strict=True))
