"""The U-Net's layers. `h` is a map `[batch, channels, height, width]`."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

GROUP = 32
"""Channels in each group of a norm."""
HEAD = 8
"""Channels in each head of an attention."""
PART = 3
"""Columns of an action in each token: a translation, a rotation, and what is left."""
Layer = TypeVar("Layer", bound=nn.Conv2d)


def count(channels: int, each: int) -> int:
    return max(1, channels // each)


def norm(channels: int, affine: bool = True) -> nn.GroupNorm:
    return nn.GroupNorm(count(channels, GROUP), channels, affine=affine)


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def zeroed(layer: Layer, bias: bool = False) -> Layer:
    for parameter in layer.parameters() if bias else [layer.weight]:
        nn.init.zeros_(parameter)
    return layer


def embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A map like `queries`, from keys and values `[batch, heads, tokens, dim]`."""
    split = rearrange(queries, "b (n d) h w -> b n (h w) d", n=keys.shape[1])
    mixed = F.scaled_dot_product_attention(split.contiguous(), keys.contiguous(), values.contiguous())
    return rearrange(mixed, "b n (h w) d -> b h w (n d)", h=queries.shape[2]).permute(0, 3, 1, 2)


class Modulation(nn.Module):
    """A group norm whose scale and shift come from the condition vector."""

    def __init__(self, channels: int, condition: int) -> None:
        super().__init__()
        self.norm, self.linear = norm(channels, affine=False), nn.Linear(condition, 2 * channels)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.linear(condition)[:, :, None, None].chunk(2, 1)
        return torch.addcmul(shift, self.norm(h), 1 + scale)


class SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads, self.norm = count(channels, HEAD), norm(channels)
        self.qkv_proj = nn.Conv2d(channels, 3 * channels, 1)
        self.out_proj = zeroed(nn.Conv2d(channels, channels, 1), bias=True)

    def forward(self, h: Tensor) -> Tensor:
        h = self.norm(h)  # DriftWorld adds the result to the normalised map, and its weights depend on that.
        queries, *rest = self.qkv_proj(h).chunk(3, 1)
        keys, values = (rearrange(x, "b (n d) h w -> b n (h w) d", n=self.heads) for x in rest)
        return h + self.out_proj(attend(queries, keys, values))


class ActionAttention(nn.Module):
    """From each position of a map of at most `side` x `side` to the action tokens."""

    def __init__(self, channels: int, token_width: int, side: int) -> None:
        super().__init__()
        self.heads, self.norm = count(channels, HEAD), norm(channels)
        self.pos_embed = embedding(1, channels, side, side)
        self.q_proj, self.kv_proj = nn.Conv2d(channels, channels, 1), nn.Linear(token_width, 2 * channels)
        self.out_proj = zeroed(nn.Conv2d(channels, channels, 1), bias=True)

    def forward(self, h: Tensor, tokens: Tensor) -> Tensor:
        queries = self.q_proj(self.norm(h) + self.pos_embed[:, :, : h.shape[2], : h.shape[3]])
        keys, values = rearrange(self.kv_proj(tokens), "b t (n two d) -> two b n t d", n=self.heads, two=2)
        return h + self.out_proj(attend(queries, keys, values))


class Block(nn.Module):
    """Two modulated convolutions, then any attention to the map itself and to the action tokens."""

    def __init__(
        self, inputs: int, outputs: int, condition: int, attention: bool, token_width: int, side: int
    ) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.norm1, self.conv1 = Modulation(inputs, condition), conv(inputs, outputs)
        self.norm2, self.conv2 = Modulation(outputs, condition), zeroed(conv(outputs, outputs))
        self.attn = SelfAttention(outputs) if attention else nn.Identity()
        self.action_attn = ActionAttention(outputs, token_width, side) if attention and token_width else None

    def forward(self, h: Tensor, condition: Tensor, tokens: Tensor | None) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(h, condition)))
        h = self.attn(self.proj(h) + self.conv2(F.silu(self.norm2(inner, condition))))
        return h if self.action_attn is None else self.action_attn(h, tokens)


class ActionTokenizer(nn.Module):
    """Actions `[batch, history, columns]` to a token for each part of each, and one that stands for none."""

    def __init__(self, columns: int, history: int, width: int) -> None:
        super().__init__()
        parts = [min(PART, columns - start) for start in range(0, columns, PART)]
        self.component_projs = nn.ModuleList(nn.Linear(part, width) for part in parts)
        self.component_type_embed = embedding(len(parts), width)
        self.frame_pos_embed, self.null_token = embedding(history, width), embedding(1, 1, width)
        self.token_mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, actions: Tensor) -> Tensor:
        parts = [layer(x) for layer, x in zip(self.component_projs, actions.split(PART, 2), strict=True)]
        tokens = torch.stack(parts, 2) + self.component_type_embed + self.frame_pos_embed[:, None]
        tokens = (tokens + self.token_mlp(tokens)).flatten(1, 2)
        return torch.cat([tokens, self.null_token.expand(len(tokens), -1, -1)], 1)
