"""Frames as they are stored and as the U-Net sees them: pixels, or a diffusers VAE's posterior."""

import threading
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priming.core.codec import Codec
from priming.core.data.dataset import Batch
from priming.core.errors import UserError
from priming.core.pictures import to_bytes
from priming.core.precision import autocast
from priming.core.randomness import Draws
from priming.world.upsampling import fold_upsampling
from priming.world.vae import META, VaeSettings
from priming.world.winograd import use_winograd

_LOADING = threading.Lock()


class VaeEncoder(nn.Module):
    """Images in [0, 1] to the scaled posterior's mean and standard deviation, `[n, 2, channels, h, w]`."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae, self.scale, vae.decoder = vae, vae.config.get("scaling_factor") or 1, None

    def forward(self, images: Tensor) -> Tensor:
        (found,) = self.vae.encode(2 * images - 1, return_dict=False)
        certain = isinstance(found, Tensor)  # Some autoencoders have no posterior.
        return self.scale * torch.stack([found, 0 * found] if certain else [found.mean, found.std], 1)


class VaeDecoder(nn.Module):
    """Latents to pixels in about [-1, 1]. A `shift_factor` is not applied, as DriftWorld applies none."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae, self.scale, vae.encoder = vae, vae.config.get("scaling_factor") or 1, None

    def forward(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents / self.scale, return_dict=False)[0]


class FrameCodec(Codec):
    """Plain pixels. `store` makes what the cache keeps of a frame, and `encode` the latent from that."""

    dtype = "uint8"

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.resolution = resolution

    def stored_shape(self) -> tuple[int, ...]:
        return (3, self.resolution, self.resolution)

    def identity(self) -> str:
        return f"pixels at {self.resolution}"

    def resize(self, images: Tensor) -> Tensor:
        """`[n, 3, height, width]`, uint8 or in [0, 1], squeezed to the model's square with no crop."""
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        return F.interpolate(images, self.resolution, mode="bilinear", antialias=True)

    def store(self, images: Tensor) -> Tensor:
        return to_bytes(self.resize(images))

    def sample(self, stored: Tensor, draws: Draws, purpose: str = "posterior") -> Tensor:
        """One draw for each row of stored frames, in the stored form."""
        return stored

    def latents(self, stored: Tensor, draws: Draws) -> Tensor:
        return self.encode(self.sample(stored.to(draws.device), draws))


class VaeCodec(FrameCodec):
    """A frame is stored as its posterior, so it is encoded once and still drawn afresh on each use."""

    stochastic = True
    dtype = "float16"

    def __init__(self, resolution: int, settings: VaeSettings) -> None:
        super().__init__(resolution)
        self.settings = settings

    def stored_shape(self) -> tuple[int, ...]:
        return _stored_shape(self.settings, self.resolution)

    def identity(self) -> str:
        return f"{self.settings.identity()} at {self.resolution}"

    def half_on(self, name: str, device: torch.device) -> nn.Module:
        """The `encoder` or the `decoder`, loaded when it is first needed."""
        if not hasattr(self, name):
            half = (VaeEncoder if name == "encoder" else VaeDecoder)(self.settings.build(device))
            fold_upsampling(half)
            if device.type == "cpu":
                use_winograd(half)
            self.add_module(name, half.to(memory_format=torch.channels_last))
        return getattr(self, name)

    def prepare(self, device: torch.device) -> None:
        self.half_on("decoder", device)

    @torch.no_grad()
    def store(self, images: Tensor) -> Tensor:
        with _LOADING:  # The cache is built by several threads.
            encoder = self.half_on("encoder", images.device)
        with autocast(images.device, bf16=False):
            return encoder(self.resize(images)).half()

    def sample(self, stored: Tensor, draws: Draws, purpose: str = "posterior") -> Tensor:
        mean, std = stored.float().unbind(-4)
        return torch.stack([mean + std * draws.normal(purpose, *mean.shape[1:]), torch.zeros_like(std)], -4)

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        history, actions = batch.condition
        return Batch(self.sample(batch.data, draws), (self.sample(history, draws, "history"), actions))

    def encode(self, data: Tensor) -> Tensor:
        return data.select(-4, 0).float()

    def decode(self, output: Tensor) -> Tensor:
        return super().decode(self.half_on("decoder", output.device)(output))


def build_codec(resolution: int, vae: VaeSettings | None) -> FrameCodec:
    return VaeCodec(resolution, vae) if vae else FrameCodec(resolution)


@cache
def _stored_shape(settings: VaeSettings, resolution: int) -> tuple[int, ...]:
    encoder, decoder = VaeEncoder(settings.build(META)), VaeDecoder(settings.build(META))
    image = torch.empty(1, 3, resolution, resolution, device=META)
    try:
        posterior = encoder(image)
        fits = decoder(posterior[:, 0]).shape == image.shape
    except (RuntimeError, ValueError):
        fits = False
    if not fits:
        raise UserError(
            f"The VAE {settings.name} does not give back images of {resolution} x {resolution}. "
            "It must be one for RGB images, and model.resolution a multiple of its stride."
        )
    return tuple(posterior.shape[1:])
