"""From tokens back to pixels."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def unpatchify(tokens: Tensor, side: int, patch: int, overlap: int = 0) -> Tensor:
    """Images `[batch, channels, side * patch, side * patch]` from row-major tokens.

    A token holds a square of `patch + 2 * overlap` pixels as (row, column, channel). Where squares overlap
    they are cross-faded linearly, which leaves no seam at the patch edges.
    """
    size = patch + 2 * overlap
    if not overlap:
        return rearrange(tokens, "b (h w) (p q c) -> b c (h p) (w q)", h=side, p=size, q=size)
    position = torch.arange(size, device=tokens.device) + 0.5
    ramp = (torch.minimum(position, size - position) / (2 * overlap)).clamp(max=1)
    window = torch.outer(ramp, ramp).flatten()[:, None]

    def add_up(squares: Tensor) -> Tensor:
        return F.fold(squares, side * patch, size, stride=patch, padding=overlap)

    squares = rearrange(tokens, "b n (pixels c) -> b c pixels n", pixels=size**2) * window
    return add_up(squares.flatten(1, 2)) / add_up(window.expand(-1, side**2))
