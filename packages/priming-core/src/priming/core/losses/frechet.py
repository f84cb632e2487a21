"""The Fréchet distance as a training loss, on running moments."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from priming.core.errors import UserError
from priming.core.losses.objectives import Matched
from priming.core.metrics.moments import Moments, frechet_distance, matrix_root
from priming.core.settings import Settings

MAX_DIM = 8192
REAL_SAMPLES = 50_000


class FrechetSettings(Settings):
    """The Fréchet loss in a recipe."""

    kind: Literal["frechet"] = "frechet"
    decay: float = Field(default=0.999, ge=0, lt=1)
    warmup: PositiveInt = 50_000
    """Samples, generated and real, that set the moments before the first update."""
    published: bool = False
    """Take the real moments from published statistics, where there are any for the data and encoders."""


class Frechet(nn.Module):
    """`FD / (sg[FD] + 0.01)` for one branch. All samples are pooled, and there are no references.

    The generated moments are `decay * sg[old] + (1 - decay) * batch`, or the plain mean of everything seen
    while that gives the batch more weight. So they need no warm-up, though `observe` can give them one.
    The real moments are those of the first 50,000 real features seen, or are given by `set_real`.
    """

    def __init__(self, decay: float = 0.999) -> None:
        super().__init__()
        self.decay = FrechetSettings(decay=decay).decay
        self.moments: dict[str, Moments] = {}
        self.real_root: Tensor | None = None
        self.measure: Callable[[Tensor], Moments] = Moments.of
        """Takes a batch's moments. Replace it to pool over processes."""

    def forward(self, active: Tensor, real: Tensor | None = None) -> Matched:
        """The loss for features `[..., dim]`. In training mode the running moments move on by this batch."""
        if real is not None and ("real" not in self.moments or self.moments["real"].count < REAL_SAMPLES):
            self.observe(real, "real")
        if "real" not in self.moments:
            raise UserError("The Fréchet loss needs real features: pass some, or call set_real first.")
        target = self._stored("real", active.device)
        if self.real_root is None:
            self.real_root = matrix_root(target.covariance())
        now = self._merged(active, "generated", self.decay)
        if self.training:
            self._store("generated", now)
        distance = frechet_distance(now.mean, now.covariance(), target.mean, self.real_root.to(active.device))
        return Matched(distance / (distance.detach() + 0.01), {"frechet": distance.detach()})

    def observe(self, features: Tensor, side: Literal["generated", "real"] = "generated") -> None:
        """Add features to one side's moments, with no decay and no loss."""
        self._store(side, self._merged(features.detach(), side, 1))

    def set_real(self, mean: Tensor, covariance: Tensor) -> None:
        """Use published statistics. Real features passed later are ignored."""
        mean = mean.double()
        self._store("real", Moments(REAL_SAMPLES, mean, covariance.double() + torch.outer(mean, mean)))

    def _merged(self, features: Tensor, side: str, decay: float) -> Moments:
        if features.shape[-1] > MAX_DIM:
            raise UserError(
                f"The Fréchet loss takes at most {MAX_DIM:,} features a branch, not {features.shape[-1]:,}. "
                'Pool the maps with the encoder\'s readouts = ["mean"].'
            )
        new = self.measure(features)
        return self._stored(side, features.device).merge(new, decay) if side in self.moments else new

    def _stored(self, side: str, device: torch.device) -> Moments:
        count, mean, second = self.moments[side]
        self.moments[side] = Moments(count, mean.to(device), second.to(device))
        return self.moments[side]

    def _store(self, side: str, moments: Moments) -> None:
        self.moments[side] = Moments(moments.count, moments.mean.detach(), moments.second.detach())
        if side == "real":
            self.real_root = None

    def get_extra_state(self) -> dict[str, Any]:
        return {side: moments._asdict() for side, moments in self.moments.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.moments, self.real_root = {side: Moments(**fields) for side, fields in state.items()}, None
