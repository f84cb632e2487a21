"""Scores `[n]` of predicted frames against their targets, both uint8 `[n, 3, height, width]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 7


def psnr(predicted: Tensor, target: Tensor) -> Tensor:
    """Equal frames count as if one value were off by one, since a mean cannot take infinity."""
    errors = (predicted.double() - target.double()).square().flatten(1)
    return 10 * torch.log10(255**2 * errors.shape[1] / errors.sum(1).clamp(min=1))


def ssim(predicted: Tensor, target: Tensor) -> Tensor:
    """As scikit-image computes it by default: uniform windows inside the image, and sample covariances."""
    x, y = predicted.double(), target.double()
    moments = F.avg_pool2d(torch.cat([x, y, x * x + y * y, x * y], 1), WINDOW, stride=1)
    mean_x, mean_y, squares, product = moments.chunk(4, 1)
    unbiased, levels = WINDOW**2 / (WINDOW**2 - 1), mean_x.square() + mean_y.square()
    luminance = (2 * mean_x * mean_y + 2.55**2) / (levels + 2.55**2)
    structure = (2 * unbiased * (product - mean_x * mean_y) + 7.65**2) / (
        unbiased * (squares - levels) + 7.65**2
    )
    return (luminance * structure).mean((1, 2, 3))
