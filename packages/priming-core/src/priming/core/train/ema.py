"""The moving average of the weights."""

import torch
from torch import nn

POWER = 17
"""The warm-up averages roughly the last 5% of the run so far (Karras et al., 2024, power function EMA)."""


def ema_decay(limit: float, step: int) -> float:
    """The decay for update `step` (from 0). It warms up, so the average holds no untrained weights."""
    return min(limit, (step / (step + 1)) ** POWER)


def constant_decay(limit: float, steps: int) -> float:
    """`limit`, unless the stage is too short for it: the starting weights must fade to `e^-10` by its end."""
    return max(0, min(limit, 1 - 10 / steps))


@torch.no_grad()
def update_average(average: nn.Module, online: nn.Module, decay: float) -> None:
    """Both networks hold fp32 weights: in bf16, a change of 1 part in 10,000 would round away."""
    torch._foreach_lerp_(list(average.parameters()), list(online.parameters()), 1 - decay)
    for kept, current in zip(average.buffers(), online.buffers(), strict=True):
        kept.copy_(current)
