"""What stage 1 does to a clean sample before the generator restores it."""

from abc import abstractmethod
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from priming.core.errors import UserError
from priming.core.losses.distances import squared_distances
from priming.core.losses.exact import exact_plan
from priming.core.randomness import Draws
from priming.core.settings import Settings

Share = Annotated[float, Field(gt=0, le=1)]


class Corrupted(NamedTuple):
    """The generator's input. Each sample's `weight` in the loss and its `level` of noise are `[batch]`."""

    input: Tensor
    weight: Tensor
    level: Tensor

    @classmethod
    def evenly(cls, corrupted: Tensor, level: float) -> "Corrupted":
        ones = corrupted.new_ones(len(corrupted))
        return cls(corrupted, ones, level * ones)


class Corruption(Settings):
    @abstractmethod
    def __call__(self, clean: Tensor, noise: Tensor, draws: Draws) -> Corrupted:
        """Mix `clean` with `noise` of the same shape. Anything else that is random comes from `draws`."""


def default_level(resolution: int) -> float:
    """The paper's 0.8 at 256 px, and less for smaller images, whose fewer pixels average less noise away.

    The odds `s / (1 - s)` grow with the cube root of the side. That is a fit to the paper's value and to a
    sweep at 32 px (`docs/results.md`), and not a law.
    """
    odds = 4 * (resolution / 256) ** (1 / 3)
    return odds / (1 + odds)


class FixedNoise(Corruption):
    """`(1 - level) * clean + level * noise`. Without a level, it follows the resolution."""

    kind: Literal["noise"] = "noise"
    level: Share | None = None

    def __call__(self, clean: Tensor, noise: Tensor, draws: Draws) -> Corrupted:
        level = self.level or default_level(clean.shape[-1])
        return Corrupted.evenly(clean.lerp(noise, level), level)


class LogitNormal(Corruption):
    """A level `s = sigmoid(mean + std * n)` for each sample, whose loss is weighted `1 / max(s, floor)^2`."""

    kind: Literal["logit-normal"] = "logit-normal"
    mean: float = 0.8
    std: PositiveFloat = 0.8
    floor: Share = 0.05

    def __call__(self, clean: Tensor, noise: Tensor, draws: Draws) -> Corrupted:
        level = (self.mean + self.std * draws.normal("level")).sigmoid().clamp(1e-5, 1 - 1e-5)
        mixed = clean.lerp(noise, level.view(-1, *[1] * (clean.ndim - 1)))
        return Corrupted(mixed, level.clamp(min=self.floor) ** -2, level)


class Masking(Corruption):
    """Exactly `round(share * patches)` square patches of each image become noise."""

    kind: Literal["masking"] = "masking"
    share: Share = 0.8
    patch: PositiveInt | None = None
    """The side of a patch in pixels. Without one, the image is cut into 16 x 16 patches, as in the paper."""

    def __call__(self, clean: Tensor, noise: Tensor, draws: Draws) -> Corrupted:
        height, width = clean.shape[-2:]
        rows, columns = (height // self.patch, width // self.patch) if self.patch else (16, 16)
        if self.patch and (height % self.patch or width % self.patch):
            raise UserError(f"pretrain.corruption.patch = {self.patch} must divide {height} x {width}.")
        rows, columns = min(rows, height), min(columns, width)
        hidden = draws.uniform("mask", rows * columns).argsort(1) < round(self.share * rows * columns)
        mask = F.interpolate(hidden.view(-1, 1, rows, columns).float(), (height, width))
        return Corrupted.evenly(torch.where(mask > 0, noise, clean), self.share)


def pair_noise(clean: Tensor, noise: Tensor, groups: Tensor) -> Tensor:
    """Reorder `noise` within each group of `groups [batch]`, to the least squared distance from `clean`."""
    paired = noise.clone()
    for group in groups.unique():
        rows = (groups == group).nonzero()[:, 0].to(clean.device)
        cost = squared_distances(clean[rows].flatten(1), noise[rows].flatten(1))
        paired[rows] = noise[rows[exact_plan(cost).argmax(1)]]
    return paired
