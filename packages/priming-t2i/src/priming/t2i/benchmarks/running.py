"""What the two benchmarks share: drawing their images, reading them back, and printing results."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priming.core.console import printable, progress, say
from priming.core.data.images import open_image
from priming.core.distributed import pick_device
from priming.core.errors import UserError
from priming.core.pictures import to_picture
from priming.core.sampling import RECORD, claim_folder
from priming.core.storage import atomic
from priming.core.train.run_folder import MODEL_FILES
from priming.t2i.data.pairs import digest
from priming.t2i.model import TextModel
from priming.t2i.sampling import provenance

EACH = 4
"""Images for a prompt, in both benchmarks."""
CHUNK = 16
"""Prompts that are drawn together. A run resumes at a whole chunk, so that its batches stay the same."""
FLOW_GUIDANCE = 5.0
"""What MiniT2I uses for benchmarks."""


class Drawing:
    """A command's MODEL, which may be a folder of finished images, and how to sample from it."""

    def __init__(
        self,
        source: Path,
        weights: str | None,
        steps: int | None,
        guidance: float | None,
        seed: int,
        out: Path | None,
    ) -> None:
        self.source, self.weights, self.seed, self.out = source.expanduser(), weights, seed, out
        self.steps, self.guidance, self.device = steps, guidance, pick_device()
        model_files = (*MODEL_FILES, "recipe.toml", "transformer")
        self.drawn = self.source.is_dir() and not any((self.source / name).exists() for name in model_files)
        if self.drawn and (weights or steps or guidance or seed or out):
            raise UserError(
                f"{source} is a folder of images, so the options for sampling and --out do not apply."
            )

    @cached_property
    def model(self) -> TextModel:
        return TextModel.load(self.source, self.weights, self.device)

    def draw(
        self, benchmark: str, prompts: Sequence[str], last: Sequence[str]
    ) -> Iterator[tuple[int, Tensor]]:
        """Claim `self.folder`, and yield each prompt's number and images unless its `last` file is there."""
        model = self.model
        guidance = FLOW_GUIDANCE if self.guidance is None and "flow" in model.config else self.guidance
        sampler = model.sampler(self.steps, guidance)
        model.text.tokenise.survey(prompts, "prompts")
        if (
            self.out
            and not (self.out.expanduser() / RECORD).exists()
            and any(self.out.expanduser().glob("[!.]*"))
        ):
            raise UserError(f"{self.out} is not empty. Nothing was changed. Use another --out.")
        record = {"benchmark": benchmark, "prompts": digest(json.dumps([prompts, last]).encode())}
        self.folder = claim_folder(self.out, record | provenance(model, sampler, self.seed))
        with progress("Sampling", len(prompts)) as advance:
            for start in range(0, len(prompts), CHUNK):
                some = prompts[start : start + CHUNK]
                if not all((self.folder / name).exists() for name in last[start : start + CHUNK]):
                    repeated = [prompt for prompt in some for _ in range(EACH)]
                    images = torch.cat([*model.stream(repeated, sampler, self.seed, EACH * start)])
                    yield from enumerate(images.cpu().split(EACH), start)
                advance(len(some))
        say(f"The images of {len(prompts):,} prompts are in {self.folder}")


def save_image(path: Path, image: Tensor) -> None:
    with atomic(path) as temporary:
        to_picture(image).save(temporary, "PNG")


def read_image(path: Path) -> np.ndarray:
    """uint8 `[height, width, 3]`."""
    try:
        with open_image(path) as image:
            return np.array(image.convert("RGB"))
    except Exception as error:  # Pillow's decoders raise all sorts on damaged files.
        raise UserError(f"{path} cannot be read ({error}), so there is no score.") from None


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    rows = {name: f"{value:.4g}" for name, value in result.get("metrics", {}).items()}
    rows |= result.get("judges", {}) | {"images": f"{result['num_samples']:,}, in {result['folder']}"}
    lines = [f"{label:28} {text}" for label, text in rows.items()]
    print(printable("\n".join([*lines, result.get("note", "")]).rstrip()))
