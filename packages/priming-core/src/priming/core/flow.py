"""Sampling along a flow, with a network that predicts the clean sample."""

from torch import Tensor

FLOOR = 0.05
"""The least level that a step divides by."""


def euler_step(x: Tensor, clean: Tensor, step: int, steps: int) -> Tensor:
    """One of `steps` equal steps from level 1 to 0."""
    return x + (clean - x) / (steps * max(1 - step / steps, FLOOR))
