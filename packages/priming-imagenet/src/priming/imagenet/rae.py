"""RAEv2: a frozen DINOv3 as stage 1's teacher, and the frozen decoder of its representation as the codec."""

from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from priming.core.codec import Codec
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.features.encoders import EncoderSettings, Sizes
from priming.core.nn.patches import unpatchify
from priming.core.settings import Settings
from priming.core.storage import load_foreign, renamed

RENAMES = {
    r"^decoder_layers": "blocks",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


class RaeSettings(Settings):
    """The sizes are those of the published networks. Others need `pretrained = false`."""

    variant: Literal["k1", "k7", "k23"] = "k7"
    """How many of the teacher's blocks are averaged."""
    pretrained: bool = True
    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    decoder_width: PositiveInt = 1152
    decoder_depth: PositiveInt = 28
    decoder_hidden: PositiveInt = 4096

    @property
    def teacher(self) -> EncoderSettings:
        sizes: Sizes = {"embed_dim": self.width, "depth": self.depth, "num_heads": self.heads}
        return EncoderSettings(
            name="vit_large_patch16_dinov3.lvd1689m", pretrained=self.pretrained, architecture=sizes
        )

    @property
    def files(self) -> list[Download]:
        """The representation's statistics, and its decoder."""
        sizes = {"stats.pt": 2_100_000, "decoder.pt": 1_660_000_000} if self.pretrained else {}
        folder = f"stage1/imagenet/dinov3l-{self.variant}"
        return [
            Download("nyu-visionx/RAEv2-models", f"{folder}/{name}", size) for name, size in sizes.items()
        ]

    def statistics(self, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The mean and the deviation `[width, side, side]` that standardise the representation."""
        if not self.pretrained or device.type == "meta":
            return torch.zeros(self.width, side, side, device=device), torch.ones(
                self.width, side, side, device=device
            )
        stored = load_foreign(self.files[0].fetch())
        return stored["mean"].float().to(device), (stored["var"].float() + 1e-5).sqrt().to(device)


class Teacher(nn.Module):
    """From images in [-1, 1] to the standardised representation `[n, width, side, side]`."""

    def __init__(self, settings: RaeSettings, side: int, device: torch.device) -> None:
        super().__init__()
        self.backbone: Any = settings.teacher.network(device).to(device)
        self.mean, self.std = settings.statistics(side, device)
        blocks = range(settings.depth)
        self.blocks = list(
            {"k1": blocks[-1:], "k7": blocks[::-2][:7][::-1], "k23": blocks[-23:]}[settings.variant]
        )
        self.requires_grad_(False).eval()

    def forward(self, clean: Tensor) -> Tensor:
        x = self.backbone.normalise(clean / 2 + 0.5)
        layers = self.backbone.model.forward_intermediates(
            x, self.blocks, output_fmt="NLC", intermediates_only=True
        )
        tokens = torch.stack([F.layer_norm(layer.float(), layer.shape[-1:]) for layer in layers])
        mixed = tokens.mean(0) + tokens[-1].mean(1, keepdim=True) if len(layers) > 1 else tokens[0]
        return (mixed.mT.unflatten(2, self.mean.shape[1:]) - self.mean) / self.std


class Decoder(nn.Module):
    """A ViT-MAE decoder, from the standardised representation to images in about [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: RaeSettings, side: int, patch: int, device: torch.device) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.side, self.patch, width = side, patch, settings.decoder_width
        norm: Any = partial(nn.LayerNorm, eps=1e-12)
        ratio = (settings.decoder_hidden + 0.5) / width  # timm rounds the product down.
        self.decoder_embed = nn.Linear(settings.width, width)
        self.trainable_cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.decoder_pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + side**2, width))
        blocks = (
            Block(width, settings.heads, ratio, True, norm_layer=norm) for _ in range(settings.decoder_depth)
        )
        self.blocks = nn.Sequential(*blocks)
        self.decoder_norm, self.decoder_pred = norm(width), nn.Linear(width, 3 * patch**2)
        for name, value in zip(("mean", "std"), settings.statistics(side, device), strict=True):
            self.register_buffer(name, value, persistent=False)

    def forward(self, latent: Tensor) -> Tensor:
        tokens = self.decoder_embed((latent * self.std + self.mean).flatten(2).mT)
        tokens = torch.cat([self.trainable_cls_token.expand(len(tokens), -1, -1), tokens], 1)
        tokens = self.decoder_pred(self.decoder_norm(self.blocks(tokens + self.decoder_pos_embed)))
        return unpatchify(tokens[:, 1:], self.side, self.patch).float()

    def take(self, stored: dict[str, Tensor]) -> None:
        """The published weights, whose queries, keys and values are apart."""
        weights = renamed(stored, RENAMES)
        for name in [name for name in weights if ".query." in name]:
            parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            weights[name.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
        self.load_state_dict(weights)


class RaeCodec(Codec):
    """The generator takes pixels, and gives the representation. Real images are compared as they are."""

    def __init__(self, settings: RaeSettings, side: int, patch: int) -> None:
        super().__init__()
        self.settings, self.side, self.patch = settings, side, patch
        self.decoder: Decoder | None = None

    def prepare(self, device: torch.device) -> None:
        if self.decoder is not None:
            return
        with torch.random.fork_rng(devices=[]), device if device.type == "meta" else torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            decoder = Decoder(self.settings, self.side, self.patch, device)
        if self.settings.pretrained and device.type != "meta":
            file = self.settings.files[1].fetch()
            try:
                decoder.take(load_foreign(file))
            except (RuntimeError, KeyError) as error:
                raise UserError(f"{file} does not fit the sizes in model.rae: {str(error)[:300]}") from None
        self.decoder = decoder.to(device).requires_grad_(False).eval()

    def decode(self, output: Tensor) -> Tensor:
        self.prepare(output.device)
        assert self.decoder is not None
        return self.decoder(output)

    def images(self, encoded: Tensor) -> Tensor:
        return super().decode(encoded)
