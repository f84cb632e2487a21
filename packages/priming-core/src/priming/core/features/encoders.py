"""Frozen encoders: images in, named branches out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from priming.core.errors import UserError
from priming.core.features.backbones import TimmBackbone, create_model, full_name
from priming.core.features.readouts import Readout, read_out
from priming.core.settings import Settings

Features = dict[str, Tensor]
"""Branches by name, each `[..., positions, dim]`."""


class Encoder(nn.Module):
    """Turns images `[n, 3, height, width]` in about [0, 1] into branches `[n, positions, dim]`.

    Args:
        network: `"pixels"`, a timm model or its name, or any callable that returns a tensor, a list of
            tensors or a dict of them. A module is frozen in place, and stays in evaluation mode.
        layers, size: for timm models; see `TimmBackbone`.
        readouts: what is taken from each output; see `Readout`. Each pair makes one branch.
        per_position: match each position by itself. Otherwise a branch is flattened to one vector.
        clamp: limit the images to [0, 1] first. A generator can then reach pure black by overshooting it.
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
        weight: float = 1,
    ) -> None:
        super().__init__()
        if isinstance(network, str):
            network = nn.Identity() if network == "pixels" else create_model(network, pretrained=True)
        if hasattr(network, "pretrained_cfg") and hasattr(network, "forward_head"):
            network = TimmBackbone(network, layers, size)
        elif layers or size:
            raise UserError("An encoder's `layers` and `size` apply only to timm models.")
        self.network, self.readouts, self.per_position = network, readouts, per_position
        self.clamp, self.weight = clamp, weight
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Features:
        outputs = self.network(images.clamp(0, 1) if self.clamp else images)
        if not isinstance(outputs, Mapping):
            outputs = dict(enumerate([outputs] if isinstance(outputs, Tensor) else outputs))
        branches = {
            f"{name}/{readout}": read_out(output, readout)
            for name, output in outputs.items()
            for readout in self.readouts
        }
        return {name: x if self.per_position else x.flatten(1)[:, None] for name, x in branches.items()}


class EncoderSettings(Settings):
    """An encoder in a recipe. The fields are `Encoder`'s, with a timm name or `"pixels"` as the network."""

    name: str
    pretrained: bool | Path = True
    """`false` gives fixed random weights, and a path reads them from that file."""
    layers: Annotated[tuple[NonNegativeInt, ...], AfterValidator(lambda x: tuple(sorted(set(x))))] = ()
    size: PositiveInt | None = None
    readouts: tuple[Readout, ...] = Field(default=("map",), min_length=1)
    per_position: bool = False
    clamp: bool = False
    weight: PositiveFloat = 1

    def build(self) -> Encoder:
        network = self.name if self.name == "pixels" else create_model(self.name, self.pretrained)
        encoder = Encoder(network, **self.model_dump(exclude={"name", "pretrained"}))
        try:
            if self.name != "pixels":
                encoder.network(torch.zeros(1, 3, 8, 8))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"The encoder {self.name} cannot run at size = {self.size}: {error}") from None
        return encoder.to(memory_format=torch.channels_last)

    @property
    def label(self) -> str:
        """The name for results, which must not pass random weights off as trained ones."""
        if self.name == "pixels":
            return self.name
        name = full_name(self.name)
        return name if self.pretrained else f"{name.partition('.')[0]} (random weights)"
