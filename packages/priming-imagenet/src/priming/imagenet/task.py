"""The parts of a class-conditional run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationInfo, field_validator
from torch import Tensor, nn

from priming.core.corruption import FixedNoise, default_level
from priming.core.data.dataset import Batch
from priming.core.data.folders import image_names
from priming.core.data.images import FORMATS
from priming.core.errors import UserError
from priming.core.evaluation.judges import Judge, Metric
from priming.core.pictures import save_grid
from priming.core.randomness import Draws
from priming.core.recipe import DataSettings, PretrainSettings, Recipe
from priming.core.task import Need, Task
from priming.imagenet import names, protocol
from priming.imagenet.data import LabelledImages, blank_images, list_images, open_fashion, open_images
from priming.imagenet.folders import UNLABELLED
from priming.imagenet.generator import Architecture
from priming.imagenet.model import ImageModel
from priming.imagenet.rae import Teacher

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
        if path := self.data_path():
            return open_images(path, self.resolution, held_out, self.recipe.data.cache)
        return open_fashion(self.resolution, held_out)

    def outline(self) -> LabelledImages:
        return self._outline

    @cached_property
    def _outline(self) -> LabelledImages:
        if path := self.recipe.data.path:
            listing = list_images(path, held_out=False)
            return blank_images(listing.name, listing.classes, listing.labels, self.resolution)
        if self.recipe.data.packaged:
            return self.dataset
        labels = np.arange(names.TRAINING_IMAGES) % 1000
        return blank_images("ImageNet", names.imagenet_classes(), labels, self.resolution)

    def describe(self) -> dict[str, Any]:
        return {"classes": self.dataset.classes}

    def check_init(self, there: dict[str, Any], here: dict[str, Any]) -> str | None:
        alike = names.same_classes(there["classes"], here["classes"])
        return super().check_init(there | {"classes": here["classes"]} if alike else there, here)

    def needs(self, last: str) -> list[Need]:
        needs, stages = super().needs(last), self.recipe.stages(last)
        if rae := self.recipe.model.rae:
            needs += [*rae.files, *[rae.teacher] * ("pretrain" in stages)]
        return needs

    def teacher(self, device: torch.device, bf16: bool) -> nn.Module | None:
        model = self.recipe.model
        return Teacher(model.rae, model.side, device) if model.rae else None

    def augment(self, batch: Batch, draws: Draws) -> Batch:
        if not self.recipe.data.flip:
            return batch
        mirrored = draws.uniform("flip", 1, 1, 1) < 0.5
        return batch._replace(data=torch.where(mirrored, batch.data.flip(-1), batch.data))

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
        save_grid(path, images, PREVIEW_COLUMNS, [names.words(self.dataset.classes[c])[0] for c in classes])

    def samples_like(
        self, model: ImageModel, real: LabelledImages | None, num: int, seed: int, rows: range
    ) -> Iterator[Tensor]:
        if real is None or [UNLABELLED] in (real.classes, model.classes):  # There are no classes to go by.
            return model.stream(model.labels(num=num)[rows], seed, rows.start)
        evenly = np.sort(real.groups)[((np.arange(num) + 0.5) * len(real) / num).astype(int)]
        return model.stream(self.labels_in(model, real)[evenly][rows], seed, rows.start)

    @staticmethod
    def labels_in(model: ImageModel, real: LabelledImages) -> Tensor:
        """The model's label for each of the data's classes."""
        if names.same_classes(model.classes, real.classes):
            return model.labels()
        if unknown := sorted(set(real.classes) - set(model.classes)):
            raise UserError(
                f"{real.name} has classes that the model was not trained on ({', '.join(unknown[:5])}), "
                "so it cannot be compared with them."
            )
        return model.labels(real.classes)

    def metrics(self, model: ImageModel | None) -> dict[str, Metric]:
        common, reference = super().metrics(model), self.recipe.evaluate.reference
        fits = self.resolution == protocol.RESOLUTION and (model is None or names.is_imagenet(model.classes))
        if reference == "published" and not fits:
            raise UserError(
                "The published statistics are of ImageNet's 1,000 classes at 256 px, and this is not. "
                "Score against your own data with --reference data."
            )
        path = self.recipe.data.path
        moved = model is not None and path is not None and not path.exists()  # Its classes must then do.
        if fits and (reference == "published" or (reference == "auto" and (moved or self._has_imagenet()))):
            return protocol.on_imagenet(common, self.recipe.evaluate.stats is not None)
        return common | {"fdr": protocol.NO_FDR}

    def published_targets(self) -> list[Judge]:
        stage = self.recipe.posttrain
        judges = [judge for encoder in stage.encoders if (judge := protocol.published_judge(encoder))]
        wanted = getattr(stage.objective, "published", False) and len(judges) == len(stage.encoders)
        return judges if wanted and self.resolution == protocol.RESOLUTION and self._has_imagenet() else []

    def _has_imagenet(self) -> bool:
        return names.is_imagenet(self.outline().classes)

    @classmethod
    def recipe_for_samples(cls, table: dict[str, Any], folder: Path) -> dict[str, Any] | None:
        """Samples are scored at their own size."""
        sizes = set()
        for name in islice(image_names(folder), 100):
            with suppress(OSError), Image.open(folder / name, formats=FORMATS) as image:
                sizes.add(image.size)
        if len(sizes) > 1 or any(width != height for width, height in sizes):
            listed = ", ".join(f"{width} x {height}" for width, height in sorted(sizes)[:3])
            raise UserError(f"Samples to score must be squares of one size, and {folder} has {listed}.")
        if not sizes:
            return None
        side = sizes.pop()[0]
        return table | {"model": {"resolution": side, "patch": side, "width": 4, "depth": 1, "heads": 1}}
