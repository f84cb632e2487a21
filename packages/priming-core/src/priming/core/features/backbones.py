"""timm models as functions of images in [0, 1]."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.features.networks.base import Normalise, resize


def full_name(name: str) -> str:
    """One spelling for each set of weights: `resnet18` is `resnet18.a1_in1k`."""
    import timm  # It takes seconds to import, and sampling does without it.

    name = re.sub(r"^hf[-_]hub:timm/", "", name)
    if ":" in name:
        return name
    if timm.is_model(name):
        with suppress(RuntimeError):  # An unknown tag.
            tag = getattr(timm.get_pretrained_cfg(name), "tag", None)
            return name.partition(".")[0] + (f".{tag}" if tag else "")
    raise UserError(f"timm has no model called {name!r}; timm.list_pretrained() gives the names")


def create_model(name: str, pretrained: bool | Path, **sizes: Any) -> nn.Module:
    """A timm model without its classifier. Untrained weights are the same on every call."""
    import timm

    name = full_name(name)
    options: dict[str, Any] = {**sizes, "num_classes": 0, "pretrained": pretrained is not False}
    if isinstance(pretrained, Path):
        options["pretrained_cfg_overlay"] = {"file": str(pretrained)}
    if name.startswith(("vit_", "deit", "eva")):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return timm.create_model(name, **options)
    except Exception as error:  # The hub, the network and the file readers share no base class.
        raise UserError(
            f"Cannot load the encoder {name!r}: {error}\nIts weights come from the Hugging Face Hub on first "
            "use. If they are gated, accept the terms there and run `hf auth login`. "
            "Offline, set the encoder's `pretrained` to a weights file."
        ) from error


def timm_download(name: str) -> Download:
    """The file that timm fetches. Its size is that of the weights in fp32, with the classifier."""
    import timm

    name = full_name(name)
    if ":" in name:
        return Download(name.partition(":")[2], "model.safetensors")
    with torch.device("meta"):
        size = sum(x.nbytes for x in timm.create_model(name).state_dict().values())
    config: Any = timm.get_pretrained_cfg(name)
    file = (config.hf_hub_filename or "model.safetensors").replace("pytorch_model.bin", "model.safetensors")
    return Download(config.hf_hub_id or f"timm/{name}", file, size)


class TimmBackbone(nn.Module):
    """Resizes and normalises as the model expects, and returns chosen layers or the pooled feature.

    `layers` are timm's intermediate indices; layers after the last one asked for do not run. `size` is the
    side that images are resized to: by default the one the model was trained at.
    """

    def __init__(self, model: Any, layers: Sequence[int] = (), size: int | None = None) -> None:
        super().__init__()
        config = model.pretrained_cfg
        count = len(getattr(model, "feature_info", ()))
        if layers and not (hasattr(model, "forward_intermediates") and max(layers) < (count or math.inf)):
            raise UserError(f"{config['architecture']} has {count} layers to read, so not {list(layers)}.")
        self.model, self.layers, self.size = model, sorted(layers), size or config["input_size"][-1]
        with next(model.parameters()).device:
            self.normalise = Normalise(config["mean"], config["std"])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.normalise(resize(images, self.size))
        if not self.layers:
            return {"pooled": self.model.forward_head(self.model.forward_features(x), pre_logits=True)}
        maps = self.model.forward_intermediates(
            x, indices=self.layers, norm=True, stop_early=True, intermediates_only=True
        )
        return {f"layer{layer}": output for layer, output in zip(self.layers, maps, strict=True)}
