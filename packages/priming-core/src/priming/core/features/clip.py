"""CLIP, from open_clip, which the task packages that use it install."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priming.core.errors import UserError
from priming.core.features.networks.base import Normalise, resize


class Clip(nn.Module):
    """Unit vectors for images and texts. `name` is `hf-hub:REPOSITORY`, `local-dir:FOLDER` or `MODEL:TAG`."""

    def __init__(self, name: str) -> None:
        import open_clip

        super().__init__()
        self.name, _, tag = (
            (name, "", "") if name.startswith(("hf-hub:", "local-dir:")) else name.partition(":")
        )
        try:
            self.model: Any = open_clip.create_model(self.name, tag or None, require_pretrained=True)
        except Exception as error:  # The hub, the network and the file readers share no base class.
            raise UserError(
                f"Cannot load the CLIP model {name!r}: {str(error).strip()[:300]}\n"
                "Name one as hf-hub:REPOSITORY, MODEL:TAG or, offline, local-dir:FOLDER."
            ) from error
        config = open_clip.get_model_preprocess_cfg(self.model)
        self.size = config["size"] if isinstance(config["size"], int) else config["size"][0]
        self.normalise = Normalise(config["mean"], config["std"])
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def images(self, images: Tensor) -> Tensor:
        """Of square images `[n, 3, side, side]` in [0, 1]."""
        return F.normalize(
            self.model.encode_image(self.normalise(resize(images, self.size).clamp(0, 1))).float()
        )

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        import open_clip

        tokens = open_clip.get_tokenizer(self.name)(list(texts)).to(self.normalise.mean.device)
        return F.normalize(self.model.encode_text(tokens).float())
