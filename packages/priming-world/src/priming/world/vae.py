"""Which diffusers VAE a model uses, and where its files are."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import model_validator

from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.local_folders import LOCAL, find_folder, name_folder
from priming.core.settings import Settings

SD3 = "stabilityai/stable-diffusion-3-medium-diffusers"
WEIGHTS = "diffusion_pytorch_model.safetensors"
FILES = ("config.json", WEIGHTS)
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


class VaeSettings(Settings):
    name: str
    """A repository of the Hugging Face Hub, or a folder."""
    subfolder: str = ""
    pretrained: bool = True

    @model_validator(mode="before")
    @classmethod
    def _name_a_folder_by_its_content(cls, given: Any) -> Any:
        """A model may be shared, so it cannot hold the path. This machine notes where that VAE is."""
        name = given.get("name") if isinstance(given, dict) else None
        if not (name and isinstance(name, str) and Path(name).expanduser().is_dir()):
            return given
        folder = Path(name, str(given.get("subfolder", ""))).expanduser().resolve()
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise UserError(f"The VAE lacks {folder / missing[0]}, so check its name and its subfolder")
        return given | {"name": name_folder(folder, FILES), "subfolder": ""}

    @property
    def is_local(self) -> bool:
        return self.name.startswith(LOCAL)

    @property
    def downloads(self) -> list[Download]:
        return [self._download(name) for name in FILES if self.pretrained and not self.is_local]

    def file(self, name: str) -> Path:
        if not self.is_local:
            download = self._download(name)
            return download.cached() or download.fetch("Or set model.vae.name to a folder with a copy.")
        if not (folder := find_folder(self.name, FILES)):
            raise UserError(
                f"The VAE {self.name} came from a folder that is not here, or has moved or changed. "
                "Give its folder with --set model.vae.name=FOLDER, or in Python with model.use_vae(FOLDER)."
            )
        return folder / name

    def identity(self) -> str:
        """Changes when the weights do. The hub's cache names a file by its hash."""
        return repr([self, *(self.file(name).resolve().name for name in FILES if self.downloads)])

    def build(self, device: torch.device) -> Any:
        """The frozen diffusers model in fp32. Only a class of diffusers' own is ever built."""
        import diffusers  # It takes seconds to import.

        trained = self.pretrained and device != META
        known = None if trained else KNOWN.get((self.name, self.subfolder))
        description = None if known else self.file("config.json")
        folder = self.file(WEIGHTS).parent if trained else None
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
