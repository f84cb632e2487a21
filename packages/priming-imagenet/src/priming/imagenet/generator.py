"""The Priming-B/L generator: a class-conditional transformer on patches, with no time input."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from priming.core.nn.attention import RMSNorm, grid_angles
from priming.core.nn.blocks import Block
from priming.core.nn.patches import PatchArchitecture, unpatchify
from priming.imagenet.rae import RaeSettings


class Architecture(PatchArchitecture):
    """The generator's size. B is width 768, depth 16 and 12 heads; L is 1024, 32 and 16."""

    class_tokens: PositiveInt = 8
    rae: RaeSettings | None = None
    """Predict this representation, and leave the pixels to its decoder."""

    @model_validator(mode="after")
    def _suits_the_decoder(self) -> Self:
        if self.rae and (self.overlap or self.patch != 16 or (self.rae.pretrained and self.side != 16)):
            raise ValueError(
                "rae needs patch 16 and no overlap and, with its trained weights, resolution 256"
            )
        return self


class Generator(nn.Module):
    """Maps noise or a corrupted image `[batch, 3, size, size]`, and labels, to an image in about [-1, 1].

    With `rae`, it gives that representation in place of the image.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, architecture: Architecture, num_classes: int) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.side = a.side
        self.patch_embed = nn.Conv2d(3, a.bottleneck, a.patch, stride=a.patch)
        self.patch_widen = nn.Conv2d(a.bottleneck, a.width, 1)
        # The spare last row keeps the shapes of the paper's checkpoints.
        self.label_embed = nn.Embedding(num_classes + 1, a.width)
        self.class_tokens = nn.Parameter(torch.randn(a.class_tokens, a.width) / a.width**0.5)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, a.class_tokens + self.side**2, a.width))
        self.blocks = nn.ModuleList(Block(a.width, a.heads) for _ in range(a.depth))
        self.final_norm = RMSNorm(a.width)
        self.final = nn.Linear(a.width, a.rae.width if a.rae else 3 * (a.patch + 2 * a.overlap) ** 2)

        nn.init.normal_(self.label_embed.weight, std=a.width**-0.5)
        nn.init.xavier_uniform_(self.patch_embed.weight)
        nn.init.xavier_uniform_(self.patch_widen.weight)
        for zero in (self.patch_embed.bias, self.patch_widen.bias, self.final.weight, self.final.bias):
            assert zero is not None
            nn.init.zeros_(zero)

        # Class tokens come first, and an angle of 0 leaves them unturned.
        angles = F.pad(grid_angles(self.side, a.width // a.heads), (0, 0, a.class_tokens, 0))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        a = self.architecture
        patches = self.patch_widen(self.patch_embed(x)).flatten(2).mT
        classes = self.class_tokens + self.label_embed(condition)[:, None]
        tokens = torch.cat([classes, patches], 1) + self.pos_embed
        for block in self.blocks:
            tokens = block(tokens, self.cos, self.sin)
        tokens = self.final(self.final_norm(tokens[:, a.class_tokens :]))
        return unpatchify(tokens, self.side, 1 if a.rae else a.patch, a.overlap)
