"""Stage 1's perceptual terms."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from priming.core.losses import Matched
from priming.core.losses.reconstruction import crop, perceptual_loss
from priming.core.recipe import PerceptualSettings


class Perceptual(nn.Module):
    """Compares predictions with their targets on one crop each, which all the encoders share."""

    def __init__(
        self, settings: PerceptualSettings, adaptive: bool, device: torch.device, bf16: bool
    ) -> None:
        super().__init__()
        self.settings, self.adaptive = settings, adaptive
        self.encoders = nn.ModuleList(each.build(device, bf16) for each in settings.encoders)
        self.compare = perceptual_loss

    def forward(
        self, prediction: Tensor, target: Tensor, boxes: Tensor, weight: Tensor, level: Tensor
    ) -> Iterator[Matched]:
        """A term for each encoder, from images in about [0, 1]. The other arguments have a row an image."""
        weight = weight * (level <= self.settings.max_level)
        prediction, target = (crop(x.clamp(0, 1), boxes, self.settings.crop) for x in (prediction, target))
        for each, encoder in zip(self.settings.encoders, self.encoders, strict=True):
            with torch.no_grad():
                wanted = encoder(target)
            yield self.compare(each.name, encoder(prediction), wanted, each.weight * weight, self.adaptive)
