"""Can a model's classes be told apart?

    python tools/class_accuracy.py runs/imagenet-demo

A linear classifier is fitted to the run's real training images, in its held-out encoder. It is
then scored on held-out real images, and on generated ones against the classes that they were asked for.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import priming.imagenet
from priming.core.evaluation.judges import View
from priming.core.evaluation.summaries import extract
from priming.core.recipe_files import read_recipe, validate
from priming.imagenet.task import ImageRecipe, ImageTask


def main(run: Path, num: int = 2000) -> None:
    task = ImageTask(validate(read_recipe(run / "recipe.toml", run), ImageRecipe))
    model = priming.imagenet.load(run, device=task.device)
    view = View(task.recipe.evaluate.encoder)
    encoder = view.encoder.build(task.device)

    def features(batches: Iterable[Tensor]) -> Tensor:
        found = torch.cat([extract(view, encoder, x.to(task.device)) for x in batches])
        return F.pad(F.normalize(found.cpu().double()), (0, 1), value=1)

    def real(held_out: bool) -> tuple[Tensor, Tensor]:
        dataset = task.open_dataset(held_out)
        images, labels = dataset.load(dataset.subset(0, 5000))
        labels = model.labels(dataset.classes)[np.asarray(labels)]
        return features(x / 255 for x in images.split(50)), labels

    x, y = real(held_out=False)
    ridge = torch.linalg.solve(x.T @ x + 0.3 * torch.eye(x.shape[1]), x.T @ F.one_hot(y).double())
    asked = model.labels(num=num)
    for name, (x, y) in {
        "real": real(held_out=True),
        "generated": (features(model.stream(asked)), asked),
    }.items():
        right = ((x @ ridge).argmax(1) == y).double()
        each = ", ".join(f"{c} {right[y == label].mean():.0%}" for label, c in enumerate(model.classes))
        print(f"{name}: {right.mean():.1%} ({each})")
    print(f"chance: {1 / len(model.classes):.1%}")


if __name__ == "__main__":
    typer.run(main)
