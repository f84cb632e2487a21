"""Frames as they are stored and as the U-Net sees them: pixels, or a diffusers VAE's posterior."""

import json
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import field_validator
from torch import Tensor, nn

from priming.core.codec import Codec
from priming.core.data.dataset import Batch
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.pictures import to_bytes
from priming.core.precision import autocast
from priming.core.randomness import Draws
from priming.core.settings import Settings

SD3 = "stabilityai/stable-diffusion-3-medium-diffusers"
WEIGHTS = "diffusion_pytorch_model.safetensors"
_KL = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
KNOWN: dict[tuple[str, str], tuple[dict[str, Any], int]] = {
    (SD3, "vae"): (
        _KL
        | {"latent_channels": 16, "scaling_factor": 1.5305}
        | {"use_quant_conv": False, "use_post_quant_conv": False},
        168_000_000,
    ),
    ("stabilityai/sd-vae-ft-mse", ""): (_KL | {"latent_channels": 4}, 335_000_000),
}
"""The configuration and the file's size of the recipes' VAEs, so that planning needs no download."""
META = torch.device("meta")
_LOADING = threading.Lock()


class VaeSettings(Settings):
    name: str
    """A repository of the Hugging Face Hub, or a folder."""
    subfolder: str = ""
    pretrained: bool = True

    @field_validator("name")
    @classmethod
    def _anchor_a_folder(cls, name: str) -> str:
        folder = Path(name).expanduser()
        return str(folder.resolve()) if folder.is_dir() else name

    @property
    def downloads(self) -> list[Download]:
        if not self.pretrained or Path(self.name).is_absolute():
            return []
        return [self._download("config.json"), self._download(WEIGHTS)]

    def file(self, name: str) -> Path:
        if not Path(self.name).is_absolute():
            download = self._download(name)
            return download.cached() or download.fetch("Or set model.vae.name to a folder with a copy.")
        if not (path := Path(self.name, self.subfolder, name)).is_file():
            raise UserError(f"The VAE lacks {path}. Put it there, as diffusers' save_pretrained writes it.")
        return path

    def identity(self) -> str:
        """Changes when the weights do."""
        if not self.pretrained:
            return repr(self)
        weights = self.file(WEIGHTS).resolve()  # The hub's cache names a file by its hash.
        changed = None if self.downloads else weights.stat().st_mtime_ns
        return repr((self, weights.name, changed, self.file("config.json").read_bytes()))

    def build(self, device: torch.device) -> Any:
        """The frozen diffusers model in fp32. Only a class of diffusers' own is ever built."""
        import diffusers  # It takes seconds to import.

        real = self.pretrained and device != META
        known = None if real else KNOWN.get((self.name, self.subfolder))
        description = None if known else self.file("config.json")
        folder = self.file(WEIGHTS).parent if real else None
        try:
            config: Any = json.loads(description.read_bytes()) if description else known and known[0]
            kind = getattr(diffusers, config["_class_name"])
            if not (issubclass(kind, diffusers.ModelMixin) and hasattr(kind, "decode")):
                raise TypeError(f"{kind.__name__} is not an autoencoder. Is model.vae.subfolder right?")
            with torch.random.fork_rng(devices=[]), META if device == META else torch.device("cpu"):
                torch.default_generator.manual_seed(0)
                if not folder:
                    return kind.from_config(config).requires_grad_(False).eval().to(device)
                vae, report = kind.from_pretrained(
                    folder, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
                )
            if report["missing_keys"]:
                raise KeyError(f"its file lacks {sorted(report['missing_keys'])[0]}")
        except Exception as error:  # diffusers and the file readers share no base class.
            raise UserError(
                f"Cannot load the VAE {self.name}: {' '.join(str(error).split())[:300]}"
            ) from error
        return vae.float().requires_grad_(False).eval().to(device)

    def _download(self, name: str) -> Download:
        size = KNOWN.get((self.name, self.subfolder), (None, None))[1] if name == WEIGHTS else 1000
        return Download(self.name, Path(self.subfolder, name).as_posix(), size, gated=self.name == SD3)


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
            kind = VaeEncoder if name == "encoder" else VaeDecoder
            self.add_module(name, kind(self.settings.build(device)).to(memory_format=torch.channels_last))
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
