"""The loss of stage 1: squared error in pixels, and optionally in the features of a random crop."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from priming.core.losses.objectives import Matched


def reconstruction_loss(prediction: Tensor, target: Tensor, weight: Tensor, adaptive: bool) -> Matched:
    """The batch mean of each sample's squared error times its `weight [batch]`.

    With `adaptive`, each error is first divided by its own detached value. The loss then stays near 1
    however well the model does, so the stats hold the plain `mse`.
    """
    error = (prediction.to(target.dtype) - target).square().flatten(1).mean(1)
    return _weighted("mse", error, weight, 1e-4 if adaptive else None)


def perceptual_loss(
    name: str, prediction: Mapping[str, Tensor], target: Mapping[str, Tensor], weight: Tensor, adaptive: bool
) -> Matched:
    """Likewise for the squared distance between two samples' features, summed over all branches."""
    errors = [(x.float() - target[branch]).square().flatten(1).sum(1) for branch, x in prediction.items()]
    return _weighted(name, torch.stack(errors).sum(0), weight, 0.01 if adaptive else None)


def _weighted(name: str, error: Tensor, weight: Tensor, floor: float | None) -> Matched:
    term = error if floor is None else error / (error.detach() + floor)
    return Matched((weight * term).mean(), {name: error.detach().mean()})


def random_boxes(uniform: Tensor, height: int, width: int) -> Tensor:
    """`(top, left, height, width)` from four uniform numbers a row.

    A box has 8 to 100% of the area and a ratio of 3:4 to 4:3, and is then cut to the image.
    """
    area, ratio, down, across = uniform.unbind(1)
    area, ratio = height * width * (0.08 + 0.92 * area), ((2 * ratio - 1) * math.log(4 / 3)).exp()
    tall, wide = (area / ratio).sqrt().round().clamp(1, height), (area * ratio).sqrt().round().clamp(1, width)
    top, left = (down * (height - tall + 1)).floor(), (across * (width - wide + 1)).floor()
    return torch.stack([top, left, tall, wide], 1)


def crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each image's box at `size` pixels: bicubic, from its first pixel's centre to its last's."""
    steps = torch.linspace(0, 1, size, device=images.device)
    top, left, tall, wide = boxes.float()[:, :, None].unbind(1)
    rows = (top + steps * (tall - 1)) * (2 / (images.shape[-2] - 1)) - 1
    columns = (left + steps * (wide - 1)) * (2 / (images.shape[-1] - 1)) - 1
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    return F.grid_sample(images, grid, "bicubic", "border", align_corners=True)
