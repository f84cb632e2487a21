"""What a named network supplies, and the steps that several share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priming.core.downloads import Download


class Network(nn.Module, ABC):
    """Maps images `[n, 3, height, width]` in about [0, 1] to named outputs.

    The constructor takes `size`, the side that images are resized to, and then the network's own sizes.
    """

    label: ClassVar[str]
    """Names the weights, in results and when asking whether training used them."""
    download: ClassVar[Download]
    size: int | None

    @classmethod
    def sizes_in(cls, file: Path) -> dict[str, Any]:
        """The constructor's arguments that suit a weights file."""
        return {}

    @abstractmethod
    def read(self, file: Path) -> None:
        """Take the weights from a file in the layout of `download`."""

    def randomise(self) -> None:
        """Called instead of `read`, for a network whose constructor leaves that to be done."""

    @classmethod
    def is_published(cls, file: Path) -> bool:
        """Whether the file is the very one that `download` names by its hash."""
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest().startswith(str(cls.download.sha256))


class Normalise(nn.Module):
    """By default, with ImageNet's channel statistics."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = (0.485, 0.456, 0.406), std: Sequence[float] = (0.229, 0.224, 0.225)
    ) -> None:
        super().__init__()
        for name, values in {"mean": mean, "std": std}.items():
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def resize(images: Tensor, size: int | None, mode: str = "bicubic") -> Tensor:
    """Antialiased, and without cropping."""
    if size is None or images.shape[-2:] == (size, size):
        return images
    return F.interpolate(images.float(), size, mode=mode, antialias=True)
