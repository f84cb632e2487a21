"""From noise to an image in about [-1, 1]: in a few steps, or along a flow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from priming.core.flow import euler_step

Text = tuple[Tensor, Tensor]
Network = Callable[[Tensor, Text], Tensor]
LEVELS = {1: (1.0,), 2: (1.0, 0.5), 3: (1.0, 0.75, 0.5), 4: (1.0, 0.75, 0.5, 0.25)}
"""The paper's levels for each number of steps."""


def few_steps(
    network: Network, text: Text, levels: Sequence[float], noise: Callable[[int], Tensor]
) -> Tensor:
    """Predict from `noise(0)`; then corrupt the prediction to each further level, and predict again."""
    image = network(noise(0), text).float()
    for step, level in enumerate(levels[1:], 1):
        image = network(image.lerp(noise(step), level), text).float()
    return image


def flow(network: Network, text: Text, x: Tensor, steps: int, guidance: float) -> Tensor:
    """MiniT2I's sampler: equal Euler steps from level 1 to 0, guided away from the output with no text."""
    no_text = (text[0], torch.zeros_like(text[1]))
    for step in range(steps):
        image = network(x, text).float()
        if guidance != 1:
            image = network(x, no_text).float().lerp(image, guidance)
        x = euler_step(x, image, step, steps)
    return x.clamp(-1, 1)
