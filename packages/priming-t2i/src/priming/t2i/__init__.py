"""Text to image."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from priming.t2i.model import TextModel


def load(
    model: str | Path, weights: str | None = None, device: "str | torch.device | None" = None
) -> "TextModel":
    """Open a run folder, a model folder, a checkpoint or a hub id, on the CPU unless `device` is given.

    `weights` is `"ema"` or `"online"`; the default is the one that the model's recipe evaluates.
    """
    from priming.t2i.model import TextModel

    return TextModel.load(model, weights, device)
