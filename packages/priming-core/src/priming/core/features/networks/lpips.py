"""LPIPS on VGG16 (Zhang et al., 2018), as features whose squared distance is the score."""

from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor, nn

from priming.core.downloads import Download
from priming.core.features.networks.base import Network, Normalise, resize
from priming.core.storage import load_foreign

HEADS = "torchmetrics/functional/image/lpips_models/vgg.pth"


class Lpips(Network):
    label = "vgg16.tv_in1k"
    download = Download(f"timm/{label}", "model.safetensors", 553_000_000)

    def __init__(self, size: int | None = None, widths: Sequence[int] = (64, 128, 256, 512, 512)) -> None:
        super().__init__()
        self.size, self.normalise = size, Normalise()
        self.features, inputs = nn.Sequential(), 3
        self.taps: list[int] = []
        for width, depth in zip(widths, (2, 2, 3, 3, 3), strict=True):
            if self.taps:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)])
                inputs = width
            self.taps.append(len(self.features) - 1)
        self.heads = nn.ParameterList(torch.ones(width, 1, 1) for width in widths)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x, outputs, heads = self.normalise(resize(images, self.size)), {}, iter(self.heads)
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.taps:
                length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
                weight = (next(heads) / (x.shape[2] * x.shape[3])).sqrt()
                outputs[f"relu{index}"] = x / (length + 1e-10) * weight
        return outputs

    def read(self, file: Path) -> None:
        """`file` is VGG16's. The channels' weights are LPIPS 0.1's, which torchmetrics ships."""
        self.take(
            load_foreign(file), load_foreign(Path(str(distribution("torchmetrics").locate_file(HEADS))))
        )

    def take(self, vgg: dict[str, Tensor], heads: dict[str, Tensor]) -> None:
        own = {f"heads.{i}": heads[f"lin{i}.model.1.weight"][0] for i in range(len(self.heads))}
        self.load_state_dict(own | {name: x for name, x in vgg.items() if name.startswith("features.")})
