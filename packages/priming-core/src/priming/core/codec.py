"""Between stored data, the space that the generator works in, and images."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from priming.core.data.dataset import Batch
from priming.core.randomness import Draws


class Codec(nn.Module):
    """Plain pixels in [-1, 1]. A task with latents overrides the methods, and keeps its weights frozen."""

    stochastic: ClassVar[bool] = False
    """Whether `draw` changes anything, in which case a real sample's features cannot be cached."""

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        """Sample what is stored as a distribution, keeping its shapes. Both stages call this before `encode`.

        Each row of `draws` has one condition, and one sample or `[real, ...]` of them.
        """
        return batch

    def prepare(self, device: torch.device) -> None:
        """Load any weights now, which would otherwise be loaded when they are first needed."""

    def encode(self, data: Tensor) -> Tensor:
        """What stage 1 corrupts and restores, in fp32, for a data set's samples: here, uint8 images."""
        return data.float() / 127.5 - 1

    def decode(self, output: Tensor) -> Tensor:
        """Images in about [0, 1]. They are not clamped, so that gradients reach pixels out of range."""
        return output.float() / 2 + 0.5

    def images(self, encoded: Tensor) -> Tensor:
        """The real images that generated ones are compared with, from what `encode` gave.

        By default they have been through the codec, so that the generator is not asked for what it loses.
        """
        return self.decode(encoded)

    def finish(self, output: Tensor) -> Tensor:
        """What users and scores get."""
        return self.decode(output).clamp(0, 1)


class Values(Codec):
    """For data that is not images: floats of about unit size, which are matched and scored as they are."""

    def encode(self, data: Tensor) -> Tensor:
        return data.float()

    decode = finish = encode  # type: ignore[assignment]
