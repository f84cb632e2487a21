"""The sizes of a transformer on patches, and the way from its tokens back to pixels."""

from typing import Self

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from priming.core.settings import Settings


class PatchArchitecture(Settings):
    resolution: PositiveInt
    patch: PositiveInt
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    bottleneck: PositiveInt = 128
    overlap: NonNegativeInt = 0
    """Pixels by which each output patch reaches into its neighbours. The paper's models have none."""

    @property
    def side(self) -> int:
        return self.resolution // self.patch

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.resolution % self.patch:
            raise ValueError(f"resolution {self.resolution} must be a multiple of patch {self.patch}")
        if self.width % (4 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of 4 x heads = {4 * self.heads}")
        if 2 * self.overlap > self.patch:
            raise ValueError(f"overlap {self.overlap} must be at most half of patch {self.patch}")
        return self


def unpatchify(tokens: Tensor, side: int, patch: int, overlap: int = 0) -> Tensor:
    """Images `[batch, channels, side * patch, side * patch]` from row-major tokens.

    A token holds a square of `patch + 2 * overlap` pixels as (row, column, channel). Where squares overlap
    they are cross-faded linearly, which leaves no seam at the patch edges.
    """
    size = patch + 2 * overlap
    if not overlap:
        return rearrange(tokens, "b (h w) (p q c) -> b c (h p) (w q)", h=side, p=size, q=size)
    position = torch.arange(size, device=tokens.device) + 0.5
    ramp = (torch.minimum(position, size - position) / (2 * overlap)).clamp(max=1)
    window = torch.outer(ramp, ramp).flatten()[:, None]

    def add_up(squares: Tensor) -> Tensor:
        return F.fold(squares, side * patch, size, stride=patch, padding=overlap)

    squares = rearrange(tokens, "b n (pixels c) -> b c pixels n", pixels=size**2) * window
    return add_up(squares.flatten(1, 2)) / add_up(window.expand(-1, side**2))
