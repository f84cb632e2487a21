"""MM-JiT: a transformer in which text tokens and image patches attend to each other, with no time input."""

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from priming.core.nn.attention import RMSNorm, grid_angles
from priming.core.nn.blocks import SwiGLU
from priming.core.nn.patches import PatchArchitecture, unpatchify
from priming.t2i.text import TextSettings


class Architecture(PatchArchitecture):
    """The generator's size. B is width 768, depth 17 and 12 heads; L is 1248, 23 and 24, with ratio 2.7."""

    text: TextSettings
    text_depth: NonNegativeInt = 2
    mlp_ratio: float = Field(default=2.6667, ge=0.25)

    @property
    def hidden(self) -> int:
        """The width inside an MLP, rounded up to a multiple of 8."""
        return -(-int(self.width * self.mlp_ratio) // 8) * 8


class Stream(nn.Module):
    """A block's weights for one kind of token. If it is not `updated`, it only lends keys and values."""

    def __init__(self, a: Architecture, updated: bool = True) -> None:
        super().__init__()
        self.norm1, self.qkv = RMSNorm(a.width), nn.Linear(a.width, 3 * a.width)
        if updated:
            self.proj = nn.Linear(a.width, a.width)
            self.norm2, self.mlp = RMSNorm(a.width), SwiGLU(a.width, a.hidden)
            for weight in self.mlp.parameters():
                nn.init.xavier_uniform_(weight)

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(self.norm1(x))

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.proj(attended)
        return x + self.mlp(self.norm2(x))


class Attending(nn.Module):
    """Unmasked attention, with one pair of norms for all heads and streams."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.heads = a.heads
        self.q_norm, self.k_norm = RMSNorm(a.width // a.heads), RMSNorm(a.width // a.heads)

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, first: int = 0) -> Tensor:
        """What the tokens from `first` on take from all of them."""
        q, k, v = rearrange(qkv, "b n (three heads d) -> three b heads n d", three=3, heads=self.heads)
        q = _rotate(self.q_norm(q[:, :, first:]), cos[first:], sin[first:])
        mixed = F.scaled_dot_product_attention(q, _rotate(self.k_norm(k), cos, sin), v)
        return rearrange(mixed, "b heads n d -> b n (heads d)")


class TextBlock(Attending):
    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        self.txt = Stream(a)

    def forward(self, txt: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.txt.update(txt, self.attend(self.txt.project(txt), cos, sin))


class JointBlock(Attending):
    """The `last` one leaves the text as it is, since nothing would read it."""

    def __init__(self, a: Architecture, last: bool) -> None:
        super().__init__(a)
        self.txt, self.img, self.last = Stream(a, not last), Stream(a), last

    def forward(self, txt: Tensor, img: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        qkv, length = torch.cat([self.txt.project(txt), self.img.project(img)], 1), txt.shape[1]
        if self.last:
            return txt, self.img.update(img, self.attend(qkv, cos, sin, length))
        for_txt, for_img = self.attend(qkv, cos, sin).split([length, img.shape[1]], 1)
        return self.txt.update(txt, for_txt), self.img.update(img, for_img)


class Generator(nn.Module):
    """Maps noise or a corrupted image `[batch, 3, size, size]`, and text, to an image in about [-1, 1].

    The condition is `text [batch, length, text width]` and `mask [batch, length]`. Where the mask is 0 a
    learned token takes the text's place and is attended to like any other, so the length matters.
    """

    cos: Tensor
    sin: Tensor
    positions: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, a.text.features))
        self.txt_embed = nn.Linear(a.text.features, a.width, bias=False)
        self.patch_embed = nn.Conv2d(3, a.bottleneck, a.patch, stride=a.patch, bias=False)
        self.patch_widen = nn.Conv2d(a.bottleneck, a.width, 1)
        self.txt_blocks = nn.ModuleList(TextBlock(a) for _ in range(a.text_depth))
        self.blocks = nn.ModuleList(JointBlock(a, i == a.depth - 1) for i in range(a.depth))
        self.final_norm = RMSNorm(a.width)
        self.final = nn.Linear(a.width, 3 * (a.patch + 2 * a.overlap) ** 2)

        nn.init.xavier_uniform_(self.patch_embed.weight)
        nn.init.xavier_uniform_(self.patch_widen.weight)
        for zero in (self.patch_widen.bias, self.final.weight, self.final.bias):
            assert zero is not None
            nn.init.zeros_(zero)

        half = a.width // a.heads // 2
        along_text = torch.outer(torch.arange(a.text.length), 10000 ** (-torch.arange(half) / half))
        angles = torch.cat([along_text, grid_angles(a.side, 2 * half)])
        rows, columns = grid_angles(a.side, a.width).chunk(2, 1)
        positions = torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], 1)
        for name, value in {"cos": angles.cos(), "sin": angles.sin(), "positions": positions}.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, x: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        a, (text, mask) = self.architecture, condition
        if text.shape[1] != (length := a.text.length):
            raise ValueError(f"The text must be padded to {length} tokens, and has {text.shape[1]}.")
        txt = self.txt_embed(torch.where(mask[..., None].bool(), text, self.mask_token)).to(self.cos.dtype)
        img = self.patch_widen(self.patch_embed(x)).flatten(2).mT + self.positions
        for block in self.txt_blocks:
            txt = block(txt, self.cos[:length], self.sin[:length])
        for block in self.blocks:
            txt, img = block(txt, img, self.cos, self.sin)
        return unpatchify(self.final(self.final_norm(img)), a.side, a.patch, a.overlap)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn `x [..., tokens, size]`, pairing each channel of its first half with one of its second."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
