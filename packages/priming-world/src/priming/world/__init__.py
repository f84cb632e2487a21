"""Action-conditioned world models: a robot's next frame in one network call."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from priming.world.model import WorldModel


def load(
    model: str | Path,
    weights: str | None = None,
    device: "str | torch.device | None" = None,
    guidance: float | None = None,
) -> "WorldModel":
    """Open a run folder, a model folder, a checkpoint or a hub id, on the CPU unless `device` is given.

    `weights` is `"ema"` or `"online"`; the default is the one that the model's recipe evaluates.
    `guidance` is for DriftWorld's files; the default is the scale that its authors evaluate.
    """
    from priming.world.model import WorldModel

    return WorldModel.load(model, weights, device, guidance)
