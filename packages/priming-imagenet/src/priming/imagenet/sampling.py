"""The `sample` command's folder: images named by class, and a sheet of them."""

import math
from pathlib import Path

from priming.core.console import say
from priming.core.pictures import save_grid
from priming.core.sampling import claim_folder, write_images
from priming.core.storage import checksum
from priming.imagenet.model import ImageModel

SHEET = 100


def write_samples(
    model: ImageModel, classes: list[str] | None, num: int, seed: int, out: Path | None
) -> None:
    wanted, labels = model.labels(classes), model.labels(classes, num)
    record = {"model": checksum(model.generator.state_dict()), "weights": model.weights}
    out = claim_folder(out, record | {"classes": classes, "num": num, "seed": seed})
    known = [model.name(label) for label in range(len(model.classes))]
    names = [known[label] for label in labels.tolist()]
    shown = write_images(out, model.stream(labels, seed), names, SHEET)
    rows, columns = len(wanted), len(shown) // len(wanted)
    if 2 <= columns <= 16:  # A labelled row for each class.
        by_class = shown[: rows * columns].unflatten(0, (columns, rows)).transpose(0, 1).flatten(0, 1)
        save_grid(out / "grid.png", by_class, columns, names[:rows])
    else:
        save_grid(out / "grid.png", shown, math.ceil(len(shown) ** 0.5))
    say(f"A sheet of them, from the {model.weights} weights, is {out / 'grid.png'}")
