"""Frozen encoders: images in, named branches out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.features.backbones import TimmBackbone, create_model, full_name, timm_download
from priming.core.features.networks import NETWORKS
from priming.core.features.readouts import Readout, read_out, tiles
from priming.core.plugins import PREFIX, Plugin
from priming.core.precision import autocast, store_in_bf16
from priming.core.settings import Settings

Features = dict[str, Tensor]
"""Branches by name, each `[..., positions, dim]`."""
Sizes = dict[str, PositiveInt | tuple[PositiveInt, ...]]
"""Arguments of a network's constructor. Being numbers, they cannot name a file or an address."""
CPU = torch.device("cpu")
OFFLINE = "Or set the encoder's `pretrained` to a copy of the file."


class Encoder(nn.Module):
    """Turns images `[n, 3, height, width]` in about [0, 1] into branches `[n, positions, dim]`.

    Args:
        network: a name as in a recipe, a timm model, or any callable that returns a tensor, a list of
            tensors or a dict of them. A module is frozen in place, and stays in evaluation mode.
        layers, size: for timm models; see `TimmBackbone`. Other named networks take `size` too.
        readouts: what is taken from each output; see `Readout`. Each pair makes one branch, except that
            windows are left out for the outputs that they do not tile.
        per_position: match each position by itself. Otherwise a branch is flattened to one vector.
        clamp: limit the images to [0, 1] first. A generator can then reach pure black by overshooting it.
        fp32: run outside autocast.
        latent: in training, read the generator's own output and not the image that the codec makes of it.
        weight: this encoder's weight in the loss, shared equally among its branches.
    """

    def __init__(
        self,
        network: str | Callable[[Tensor], Any],
        *,
        layers: Sequence[int] = (),
        size: int | None = None,
        readouts: Sequence[str] = ("map",),
        per_position: bool = False,
        clamp: bool = False,
        fp32: bool = False,
        latent: bool = False,
        weight: float = 1,
    ) -> None:
        super().__init__()
        if isinstance(network, str):
            network = EncoderSettings(name=network, layers=tuple(layers), size=size).network()
        elif hasattr(network, "pretrained_cfg") and hasattr(network, "forward_head"):
            network = TimmBackbone(network, layers, size)
        elif layers or size:
            raise UserError("An encoder's `layers` and `size` apply only to timm models.")
        self.network, self.readouts, self.per_position = network, readouts, per_position
        self.clamp, self.fp32, self.latent, self.weight = clamp, fp32, latent, weight
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Features:
        with autocast(images.device, bf16=False) if self.fp32 else nullcontext():
            outputs = self.network(images.clamp(0, 1) if self.clamp else images)
        if not isinstance(outputs, Mapping):
            outputs = dict(enumerate([outputs] if isinstance(outputs, Tensor) else outputs))
        for readout in self.readouts:
            if not any(tiles(output, readout) for output in outputs.values()):
                shapes = [list(output.shape[1:]) for output in outputs.values()]
                raise UserError(f"The readout {readout} cannot tile any of the encoder's outputs: {shapes}.")
        return {
            f"{name}/{key}": x for name, output in outputs.items() for key, x in self.read(output).items()
        }

    def read(self, output: Tensor) -> Features:
        """The branches of one output."""
        found = {readout: read_out(output, readout) for readout in self.readouts if tiles(output, readout)}
        return {name: x if self.per_position else x.flatten(1)[:, None] for name, x in found.items()}


class EncoderSettings(Settings):
    """An encoder in a recipe. The fields after `architecture` are `Encoder`'s."""

    name: str
    """`"pixels"`, a key of `NETWORKS`, `"plugin:NAME"`, or a timm model."""
    pretrained: bool | Path = True
    """`false` gives fixed random weights, and a path reads them from that file."""
    architecture: Sizes | None = None
    layers: Annotated[tuple[NonNegativeInt, ...], AfterValidator(lambda x: tuple(sorted(set(x))))] = ()
    size: PositiveInt | None = None
    readouts: tuple[Readout, ...] = Field(default=("map",), min_length=1)
    per_position: bool = False
    clamp: bool = False
    fp32: bool = False
    latent: bool = False
    weight: PositiveFloat = 1

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def build(self, device: torch.device = CPU, bf16: bool = False) -> Encoder:
        """With `bf16`, the encoder is for use under autocast alone. On the meta device, nothing is loaded."""
        options = self.model_dump(exclude={"name", "pretrained", "architecture", "layers", "size"})
        encoder = Encoder(self.network(device), **options).to(device)
        if all(weight.ndim < 5 for weight in encoder.parameters()):
            encoder.to(memory_format=torch.channels_last)
        try:
            if self.size:
                encoder.network(torch.zeros(1, 3, 8, 8, device=device))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"The encoder {self.name} cannot run at size = {self.size}: {error}") from None
        return store_in_bf16(encoder) if bf16 and not self.fp32 else encoder

    def network(self, device: torch.device = CPU) -> nn.Module:
        meta = device.type == "meta"
        if self.name.startswith(PREFIX):
            if self.layers or self.size or self.pretrained is not True:
                raise UserError(f"{self.name} takes only `architecture`, and no layers, size or pretrained.")
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return Plugin(name=self.name.removeprefix(PREFIX), options=self.architecture or {}).build(
                    nn.Module
                )
        if self.name not in ("pixels", *NETWORKS):
            with device if meta else CPU:
                model = create_model(self.name, not meta and self.pretrained, **self.architecture or {})
            return TimmBackbone(model, self.layers, self.size)
        if self.layers or (self.name == "pixels" and self.size):
            raise UserError(
                f"{self.name} takes no `{'layers' if self.layers else 'size'}`, as timm models do."
            )
        if self.name == "pixels":
            return nn.Identity()
        kind, file = NETWORKS[self.name], self.pretrained if isinstance(self.pretrained, Path) else None
        if self.pretrained is True and not meta:
            file = kind.download.fetch(OFFLINE)
        try:
            sizes = (kind.sizes_in(file) if file else {}) | (self.architecture or {})
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
                (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(0)
                network = kind(self.size, **sizes)
                if not file:
                    network.randomise()
            if file and not meta:
                network.read(file)
        except Exception as error:  # Each file format's reader has errors of its own.
            problem = " ".join(str(error).split())[:300] or type(error).__name__
            raise UserError(f"Cannot load {self.name}{f' from {file}' if file else ''}: {problem}") from error
        return network

    @property
    def download(self) -> Download | None:
        if self.name == "pixels" or self.name.startswith(PREFIX) or self.pretrained is not True:
            return None
        return NETWORKS[self.name].download if self.name in NETWORKS else timm_download(self.name)

    def fetch(self) -> None:
        """Make sure that the weights can be had, without keeping them in memory."""
        if isinstance(self.pretrained, Path) and not self.pretrained.exists():
            raise UserError(f"The weights of {self.name}, {self.pretrained}, do not exist.")
        if (download := self.download) and not download.cached():
            if self.name in NETWORKS:
                download.fetch(OFFLINE)
            else:
                self.network()  # timm knows which other files will do.

    @property
    def label(self) -> str:
        """The name for results, which must not pass random weights off as trained ones."""
        if self.name == "pixels" or self.name.startswith(PREFIX):
            return self.name
        name = NETWORKS[self.name].label if self.name in NETWORKS else full_name(self.name)
        return name if self.pretrained else f"{name.partition('.')[0]} (random weights)"
