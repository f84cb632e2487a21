"""LPIPS on VGG16 or AlexNet (Zhang et al., 2018), as features whose squared distance is the score."""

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
    heads_file = HEADS

    def __init__(self, size: int | None = None, widths: Sequence[int] = (64, 128, 256, 512, 512)) -> None:
        super().__init__()
        self.size, self.normalise = size, Normalise()
        self.features = nn.Sequential()
        self.taps: list[int] = []
        self.build(widths)
        self.heads = nn.ParameterList(torch.ones(width, 1, 1) for width in widths)

    def build(self, widths: Sequence[int]) -> None:
        """Fill `features` as torchvision numbers them, and `taps` with the layers that are compared."""
        inputs = 3
        for width, depth in zip(widths, (2, 2, 3, 3, 3), strict=True):
            if self.taps:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)])
                inputs = width
            self.taps.append(len(self.features) - 1)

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
        """`file` is the trunk's. The channels' weights are LPIPS 0.1's, which torchmetrics ships."""
        heads = Path(str(distribution("torchmetrics").locate_file(self.heads_file)))
        self.take(load_foreign(file), load_foreign(heads))

    def take(self, trunk: dict[str, Tensor], heads: dict[str, Tensor]) -> None:
        own = {f"heads.{i}": heads[f"lin{i}.model.1.weight"][0] for i in range(len(self.heads))}
        self.load_state_dict(own | {name: x for name, x in trunk.items() if name.startswith("features.")})


class AlexLpips(Lpips):
    """The variant that papers report. Images must have sides of at least 31."""

    label = "alexnet"
    download = Download(
        "https://download.pytorch.org/models", "alexnet-owt-7be5be79.pth", 244_000_000, sha256="7be5be79"
    )
    heads_file = HEADS.replace("vgg", "alex")

    def __init__(self, size: int | None = None, widths: Sequence[int] = (64, 192, 384, 256, 256)) -> None:
        super().__init__(size, widths)

    def build(self, widths: Sequence[int]) -> None:
        shapes = [(11, 4, 2), (5, 1, 2), *[(3, 1, 1)] * 3]
        for inputs, width, shape in zip((3, *widths[:-1]), widths, shapes, strict=True):
            if len(self.taps) in (1, 2):
                self.features.append(nn.MaxPool2d(3, 2))
            self.features.extend([nn.Conv2d(inputs, width, *shape), nn.ReLU(inplace=True)])
            self.taps.append(len(self.features) - 1)
