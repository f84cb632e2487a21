"""A trained class-conditional model: images from class names."""

import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from priming.core.errors import UserError
from priming.core.randomness import Draws
from priming.core.recipe_files import validate
from priming.core.snapshot import Snapshot
from priming.core.task import Model
from priming.imagenet import names
from priming.imagenet.generator import Architecture, Generator
from priming.imagenet.rae import RaeCodec

Class = str | int
BATCH = 64


class ImageModel(Model):
    """`generator(x, labels)`, and the names of the labels in `classes`."""

    task = "imagenet"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        architecture = validate(config["architecture"], Architecture)
        self.classes: list[str] = config["classes"]
        self.shape = (3, architecture.resolution, architecture.resolution)
        self.generator = Generator(architecture, len(self.classes))
        if architecture.rae:
            self.codec = RaeCodec(architecture.rae, architecture.side, architecture.patch)

    @classmethod
    def convert(cls, file: Path) -> Snapshot:
        from priming.imagenet.released import read_checkpoint

        return read_checkpoint(file)

    def sample(
        self, classes: Class | Iterable[Class] | Tensor | None = None, num: int | None = None, seed: int = 0
    ) -> Tensor:
        """Images `[num, 3, size, size]` in [0, 1], which take the classes in turn.

        `classes` are names or numbers, and by default all. `num` is by default one for each.
        """
        return torch.cat(list(self.stream(self.labels(classes, num), seed)))

    def stream(self, labels: Tensor, seed: int = 0, first: int = 0) -> Iterator[Tensor]:
        """Images `first` onward, one a label, in batches. Image i always has the same noise."""
        draws = Draws((seed,), range(first, first + len(labels)), self.device)
        for start in range(0, len(labels), BATCH):
            part = slice(start, start + BATCH)
            yield self.generate(labels[part].to(self.device), draws[part])

    def labels(
        self, classes: Class | Iterable[Class] | Tensor | None = None, num: int | None = None
    ) -> Tensor:
        """The labels that `sample` draws for."""
        if isinstance(classes, Tensor):
            classes = classes.flatten().tolist()
        if classes is None:
            labels = torch.arange(len(self.classes))
        else:
            several = isinstance(classes, Iterable) and not isinstance(classes, str)
            labels = torch.tensor([self.label(c) for c in (classes if several else [classes])])  # type: ignore[arg-type, union-attr]
        if not len(labels) or (num is not None and num < 1):
            raise UserError("Ask for at least one class and one image.")
        return labels if num is None else labels[torch.arange(num) % len(labels)]

    def label(self, wanted: Class) -> int:
        """A class's number. Text is a name first, in any case, and only then a number written out."""
        count = len(self.classes)
        if isinstance(wanted, str):
            found = names.find(wanted, self.classes)
            wanted = int(wanted) if found is None else found
        if not 0 <= operator.index(wanted) < count:
            raise UserError(f"There is no class {wanted}. The numbers run from 0 to {count - 1}.")
        return int(wanted)

    def name(self, label: int) -> str:
        """What people call a class: "goldfish" for ImageNet's n01443537."""
        return names.words(self.classes[label])[0]
