"""DriftWorld's U-Net (arXiv 2607.15065), without its guidance layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from priming.core.settings import Settings
from priming.world.blocks import GROUP, HEAD, ActionTokenizer, Block, conv, count, norm, zeroed
from priming.world.vae import VaeSettings

POSITIONS = 16
"""The least side of the table of positions in attention to actions."""


class Architecture(Settings):
    resolution: PositiveInt
    vae: VaeSettings | None = None
    history: PositiveInt = 4
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    depths: tuple[PositiveInt, ...]
    attention: tuple[bool, ...]
    condition_width: PositiveInt = 256
    token_width: NonNegativeInt = 0
    patch: PositiveInt = 1
    residual: bool = False

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if not len(self.widths) == len(self.depths) == len(self.attention):
            raise ValueError("widths, depths and attention must each have one entry for each level")
        sizes = [*self.widths, *(2 * w for w in self.widths), *map(sum, pairwise(self.widths))]
        if any(n % count(n, GROUP) for n in sizes) or any(n % count(n, HEAD) for n in self.widths):
            raise ValueError(f"widths cannot be split into groups and heads. Use multiples of {GROUP}")
        return self


class UNet(nn.Module):
    """The clean next latent, from `x [batch, channels, h, w]` and the condition `(history, actions)`.

    `history` is `[batch, history, channels, h, w]` and `actions` is `[batch, history, columns]`, oldest
    first. Action t was taken at frame t, so the last one leads to the frame that is predicted.

    Args:
        shape: of one latent.
        statistics: each column's mean and spread, if actions are to be normalised. They are kept with the
            weights, so that training on other episodes later does not change what an action means.
    """

    action_statistics: Tensor | None

    def __init__(
        self,
        architecture: Architecture,
        shape: Sequence[int],
        columns: int,
        statistics: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        self.architecture = a = architecture
        channels, widths, size = shape[0] * a.patch**2, a.widths, a.condition_width
        self.multiple = a.patch * 2 ** (len(widths) - 1)
        self.register_buffer("action_statistics", torch.tensor(statistics) if statistics else None)

        def block(inputs: int, outputs: int, level: int, attention: bool = False) -> Block:
            side = max(POSITIONS, -(-max(shape[1:]) // self.multiple) * 2 ** (len(widths) - 1 - level))
            return Block(inputs, outputs, size, attention or a.attention[level], a.token_width, side)

        each = -(-size // a.history)
        self.act_emb = nn.Sequential(nn.Linear(columns, each), nn.ReLU(), nn.Flatten())
        self.cond_proj = nn.Sequential(nn.Linear(each * a.history, size), nn.SiLU(), nn.Linear(size, size))
        self.action_tokenizer = ActionTokenizer(columns, a.history, a.token_width) if a.token_width else None
        self.conv_in = conv((a.history + 1) * channels, widths[0])
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, (above, width) in enumerate(pairwise((widths[0], *widths))):
            inner = [width] * a.depths[level]
            self.down.append(nn.ModuleList(block(i, o, level) for i, o in pairwise([above, *inner])))
            self.up.insert(0, nn.ModuleList(block(width + o, o, level) for o in [*inner, above]))
        self.middle = nn.ModuleList(block(widths[-1], widths[-1], len(widths) - 1, True) for _ in range(2))
        self.downsamples = nn.ModuleList([nn.Identity(), *(conv(w, w, stride=2) for w in widths[:-1])])
        self.upsamples = nn.ModuleList([nn.Identity(), *(conv(w, w) for w in reversed(widths[:-1]))])
        for layer in self.downsamples.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.orthogonal_(layer.weight)
        self.norm_out, self.conv_out = norm(widths[0]), zeroed(conv(widths[0], channels))

    def forward(self, x: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        history, actions = condition
        if self.action_statistics is not None:
            actions = (actions - self.action_statistics[0]) / self.action_statistics[1]
        vector = self.cond_proj(self.act_emb(actions))
        tokens = None if self.action_tokenizer is None else self.action_tokenizer(actions)

        patch = self.architecture.patch
        h = F.pixel_unshuffle(torch.cat([history.flatten(1, 2), x], 1), patch)
        h = self.conv_in(h.contiguous(memory_format=torch.channels_last))
        (height, width), multiple = h.shape[2:], self.multiple // patch
        h, skips = F.pad(h, (0, -width % multiple, 0, -height % multiple)), []
        for resample, blocks in zip(self.downsamples, self.down, strict=True):
            skips.append(h := resample(h))
            for block in blocks.children():
                skips.append(h := block(h, vector, tokens))
        for block in self.middle:
            h = block(h, vector, tokens)
        for level, (resample, blocks) in enumerate(zip(self.upsamples, self.up, strict=True)):
            h = resample(F.interpolate(h, scale_factor=2.0)) if level else h
            for block in blocks.children():
                h = block(torch.cat([h, skips.pop()], 1), vector, tokens)
        output = F.pixel_shuffle(self.conv_out(F.silu(self.norm_out(h[:, :, :height, :width]))), patch)
        return history[:, -1] + output if self.architecture.residual else output
