"""The parts of a class-conditional run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationInfo, field_validator
from torch import Tensor

from priming.core.corruption import FixedNoise, default_level
from priming.core.errors import UserError
from priming.core.pictures import save_grid
from priming.core.randomness import Draws
from priming.core.recipe import DataSettings, PretrainSettings, Recipe
from priming.core.task import Task
from priming.imagenet.data import UNLABELLED, LabelledImages, open_fashion, open_folder
from priming.imagenet.generator import Architecture
from priming.imagenet.model import ImageModel

PREVIEW_ROWS = 10
PREVIEW_COLUMNS = 12


class ImageData(DataSettings):
    flip: bool = False
    """Mirror half of stage 1's images. Stage 2 always matches the images as they are."""


class ImageRecipe(Recipe):
    model: Architecture
    data: ImageData = ImageData()

    @field_validator("pretrain")
    @classmethod
    def _state_the_level(cls, stage: PretrainSettings, info: ValidationInfo) -> PretrainSettings:
        """So that a run records the noise level that followed from its resolution."""
        if stage.corruption != FixedNoise() or "model" not in info.data:
            return stage
        level = round(default_level(info.data["model"].resolution), 4)
        return stage.model_copy(update={"corruption": FixedNoise(level=level)})


class ImageTask(Task[ImageRecipe, LabelledImages, ImageModel]):
    recipe_type = ImageRecipe
    model_type = ImageModel

    def open_dataset(self, held_out: bool) -> LabelledImages:
        data, size = self.recipe.data, self.recipe.model.resolution
        return (
            open_folder(data.path, size, held_out, data.cache) if data.path else open_fashion(size, held_out)
        )

    def describe(self) -> dict[str, Any]:
        return {"classes": self.dataset.classes}

    def augment(self, data: Tensor, draws: Draws) -> Tensor:
        if not self.recipe.data.flip:
            return data
        return torch.where(draws.uniform("flip", 1, 1, 1) < 0.5, data.flip(-1), data)

    def preview(self, model: ImageModel | None, path: Path) -> None:
        """A row for each of up to ten classes. With few classes, each gets several rows."""
        count = len(self.dataset.classes)
        rows = min(PREVIEW_ROWS, count * max(1, 6 // count))
        classes = np.arange(rows) * count // rows
        if model is None:
            members = [self.dataset.members[c] for c in np.unique(classes)]
            each = rows * PREVIEW_COLUMNS // len(members)
            picks = np.concatenate([m[np.arange(each) * len(m) // each] for m in members])
            images = self.dataset.load(picks).data / 255
        else:
            images = model.sample(torch.from_numpy(classes.repeat(PREVIEW_COLUMNS)))
        save_grid(path, images, PREVIEW_COLUMNS, [self.dataset.classes[c] for c in classes])

    def samples_like(self, model: ImageModel, real: LabelledImages, num: int, seed: int) -> Iterator[Tensor]:
        if [UNLABELLED] in (real.classes, model.classes):  # One side has no classes to go by.
            return model.stream(model.labels(num=num), seed)
        if unknown := sorted(set(real.classes) - set(model.classes)):
            raise UserError(
                f"{real.name} has classes that the model was not trained on ({', '.join(unknown[:5])}), "
                "so it cannot be scored against them."
            )
        evenly = np.sort(real.groups)[((np.arange(num) + 0.5) * len(real) / num).astype(int)]
        return model.stream(model.labels(real.classes)[evenly], seed)
