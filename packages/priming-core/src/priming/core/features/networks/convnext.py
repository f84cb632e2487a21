"""ConvNeXt V2 Base, read from the file that transformers uses, and run by timm."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from priming.core.downloads import Download
from priming.core.features.networks.base import Network, Normalise, resize
from priming.core.features.readouts import read_out
from priming.core.storage import load_foreign, renamed

RENAMES = {
    r"^convnextv2\.(encoder\.)?": "",
    r"embeddings\.patch_embeddings": "stem.0",
    r"embeddings\.layernorm": "stem.1",
    r"^layernorm": "head.norm",
    r"downsampling_layer": "downsample",
    r"layers\.": "blocks.",
    r"dwconv": "conv_dw",
    r"layernorm": "norm",
    r"pwconv": "mlp.fc",
    r"grn": "mlp.grn",
}


class ConvNeXt(Network):
    """The paper's 13 outputs: standardised maps, their means and deviations, and the pooled feature."""

    label = "convnextv2_base.fcmae_ft_in22k_in1k"  # timm's name for this checkpoint, which FDr6 also uses.
    download = Download(
        "facebook/convnextv2-base-22k-224",
        "model.safetensors",
        355_000_000,
        "758ff0922dc09136abb55774e7f8b1e1bd0dc344",
    )

    def __init__(
        self,
        size: int | None = None,
        widths: Sequence[int] = (128, 256, 512, 1024),
        depths: Sequence[int] = (3, 3, 27, 3),
    ) -> None:
        from timm.models import convnext

        super().__init__()
        self.size, self.normalise = size or 224, Normalise()
        options: dict[str, Any] = {"dims": tuple(widths), "depths": tuple(depths), "ls_init_value": None}
        self.model: Any = convnext.ConvNeXt(num_classes=0, use_grn=True, **options)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps, outputs = self.stages(images), {}
        for stage, x in enumerate(maps):
            variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)
            standard = (x - mean) / (variance.clamp(min=1e-20).sqrt() + 1e-3)
            if stage:
                outputs[f"stage{stage}"] = standard
            outputs |= {f"stage{stage}_{name}": read_out(standard, name) for name in ("mean", "std")}
        # The last is a repeat, which the paper counts as a branch.
        return outputs | {"global_mean": self.pooled(maps[-1], 1e-6), "global_std": outputs["stage3_std"]}

    def stages(self, images: Tensor) -> list[Tensor]:
        x = self.model.stem(self.normalise(resize(images, self.size, "bilinear")))
        return [x := stage(x) for stage in self.model.stages]

    def pooled(self, last: Tensor, eps: float) -> Tensor:
        norm = self.model.head.norm
        return F.layer_norm(last.float().mean((2, 3)), norm.normalized_shape, norm.weight, norm.bias, eps)

    @classmethod
    def sizes_in(cls, file: Path) -> dict[str, Any]:
        weights = _weights(file)
        blocks = [[x for k, x in weights.items() if re.match(rf"stages.{s}.*_dw.bias", k)] for s in range(4)]
        return {"widths": [len(each[0]) for each in blocks], "depths": [len(each) for each in blocks]}

    def read(self, file: Path) -> None:
        self.model.load_state_dict(_weights(file))


class PooledConvNeXt(ConvNeXt):
    """The pooled feature alone, as transformers gives it: the paper's second perceptual term."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"pooled": self.pooled(self.stages(images)[-1], 1e-12)}


def _weights(file: Path) -> dict[str, Tensor]:
    weights = renamed(load_foreign(file), RENAMES)
    return {k: x.flatten() if ".grn." in k else x for k, x in weights.items() if "classifier" not in k}
