"""A frozen VAE's wide 3 x 3 convolutions on a CPU, by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

A 4 x 4 tile of outputs takes 36 multiplications for each pair of channels, and not 144. cuDNN has this
algorithm, and PyTorch's CPU kernels do not. The result differs from theirs by about 3 parts in a million.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

CHANNELS = 256
"""With fewer, transforming the tiles costs what the products save."""
BLOCK = 2**22
"""Values that are transformed at a time."""
POINTS = (0, 1, -1, 2, -2)
"""Tiles and taps are polynomials, which are multiplied at these points and at infinity."""


def _values(terms: int) -> Tensor:
    """`[6, terms]`: from a polynomial's coefficients to its values."""
    finite = torch.linalg.vander(torch.tensor(POINTS, dtype=torch.float64), N=terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


TAPS, TILES, OUTPUTS = (
    torch.kron(x.contiguous(), x.contiguous()).float()
    for x in (_values(3), _values(6).inverse().T, _values(4).T)
)


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """With padding 1, for transformed `taps [36, inputs, outputs]`."""
    _, channels, height, width = x.shape
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    tiles = rearrange(padded.unfold(1, 6, 4).unfold(2, 6, 4), "n h w c p q -> p q n h w c")
    count, rows, columns = tiles.shape[2:5]
    output = x.new_empty(count, rows, 4, columns, 4, taps.shape[2])
    step = max(1, BLOCK // (36 * columns * channels))
    images = max(1, step // rows)
    for first in range(0, count, images):
        for top in range(0, rows, step):
            part = tiles[:, :, first : first + images, top : top + step]
            products = (TILES @ part.reshape(36, -1)).view(36, -1, channels) @ taps
            found = (OUTPUTS @ products.view(36, -1)).view(4, 4, *part.shape[2:5], -1)
            output[first : first + images, top : top + step] = rearrange(found, "p q n h w c -> n h p w q c")
    return rearrange(output, "n h p w q c -> n (h p) (w q) c")[:, :height, :width].permute(0, 3, 1, 2)


class Winograd(nn.Conv2d):
    """It is a plain convolution on a GPU and under autocast. Its weights must not change once it has run."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self.transformed: dict[bool, Tensor] = {}

    def taps(self, backward: bool) -> Tensor:
        if backward not in self.transformed:
            weight = self.weight.flip(2, 3) if backward else self.weight.transpose(0, 1)
            self.transformed[backward] = torch.tensordot(TAPS, weight.flatten(2), ([1], [2]))
        return self.transformed[backward]

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        output = _Convolution.apply(x, self)
        return output if self.bias is None else output + self.bias[:, None, None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Winograd) -> Tensor:
        ctx.layer = layer
        return _convolve(x, layer.taps(backward=False))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _convolve(gradient, ctx.layer.taps(backward=True)), None


def use_winograd(network: nn.Module) -> None:
    for name, conv in list(network.named_modules()):
        if type(conv) is nn.Conv2d and min(conv.in_channels, conv.out_channels) >= CHANNELS:
            layout = (
                conv.kernel_size,
                conv.stride,
                conv.padding,
                conv.dilation,
                conv.groups,
                conv.padding_mode,
            )
            if layout == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
                network.set_submodule(name, Winograd(conv))
