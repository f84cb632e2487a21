"""How often the text-to-image demo draws the colour and the garment that it is asked for.

    python tools/prompt_accuracy.py runs/t2i-demo --picture docs/t2i-demo.png

The colour is the dye nearest to the image's mean hue. The garment comes from a kernel classifier of the
undyed image, fitted to the real training images. `spread` is the pixel deviation among a prompt's images.
"""

from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import priming.t2i
from priming.core.data import fashion
from priming.core.pictures import save_grid
from priming.t2i.data.garments import COLOURS, EXAMPLES, GARMENTS, WITHHELD, WORDINGS, Garments

KINDS = list(product(COLOURS, GARMENTS))


class Checker:
    def __init__(self, size: int) -> None:
        grey = torch.from_numpy(fashion.read_fashion(size, False).copy()).view(
            -1, len(fashion.CLASSES), size**2
        )
        self.known = F.normalize(grey[:, [fashion.CLASSES.index(g) for g in GARMENTS]].flatten(0, 1).float())
        labels = torch.eye(len(GARMENTS)).repeat(len(grey), 1)
        self.weights = torch.linalg.solve(self.kernel(self.known) + 0.1 * torch.eye(len(labels)), labels)

    def kernel(self, shapes: Tensor) -> Tensor:
        return (4 * (shapes @ self.known.T - 1)).exp()

    def kinds(self, images: Tensor) -> Tensor:
        """Each image's place in `KINDS`."""
        dyes = F.normalize(torch.tensor([*COLOURS.values()]).float())
        colours = (images.mean((2, 3)) @ dyes.T).argmax(1)
        garments = (self.kernel(F.normalize(images.amax(1).flatten(1))) @ self.weights).argmax(1)
        return colours * len(GARMENTS) + garments

    def report(self, name: str, images: Tensor) -> None:
        """`images` take the `KINDS` in turn."""
        right = (self.kinds(images).view(-1, len(KINDS)) == torch.arange(len(KINDS))).float().mean(0)
        withheld = torch.tensor([kind in WITHHELD for kind in KINDS])
        print(
            f"{name:8} all {right.mean():.1%}  seen {right[~withheld].mean():.1%}  "
            f"withheld {right[withheld].mean():.1%}  worst prompt {right.min():.0%}  "
            f"spread {images.unflatten(0, (-1, len(KINDS))).std(0).mean():.3f}"
        )


def main(run: Path, each: int = 50, picture: Path | None = None) -> None:
    model = priming.t2i.load(run)
    checker, real = Checker(model.shape[-1]), Garments(model.shape[-1], held_out=True)
    images = torch.stack([torch.from_numpy(real.image(i)) for i in range(len(real))])
    checker.report("real", images.permute(0, 3, 1, 2) / 255)
    prompts = [WORDINGS[0].format(*kind) for kind in KINDS]
    for steps in (1, 2):
        checker.report(
            f"{steps} step{'s' * (steps > 1)}", model.sample(prompts, each * len(KINDS), steps=steps)
        )
    if picture:
        rows = [prompt for prompt in EXAMPLES for _ in range(6)]
        sides = [model.sample(rows, steps=steps).unflatten(0, (-1, 6)) for steps in (1, 2)]
        sheet = torch.cat([sides[0], torch.ones_like(sides[0][:, :1]), sides[1]], 1)
        save_grid(picture, sheet.flatten(0, 1), 13, EXAMPLES)


if __name__ == "__main__":
    typer.run(main)
