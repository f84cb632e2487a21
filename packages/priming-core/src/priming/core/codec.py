"""Between stored data, the space that the generator works in, and images."""

from torch import Tensor, nn


class Codec(nn.Module):
    """Plain pixels in [-1, 1]. A task with latents overrides both methods, and keeps its weights frozen."""

    def encode(self, data: Tensor) -> Tensor:
        """What the generator should produce, in fp32, for a data set's samples: here, uint8 images."""
        return data.float() / 127.5 - 1

    def decode(self, output: Tensor) -> Tensor:
        """Images in about [0, 1]. They are not clamped, so that gradients reach pixels out of range."""
        return output.float() / 2 + 0.5
