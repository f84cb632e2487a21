"""`priming imagenet`: the common verbs, and `sample`."""

from pathlib import Path
from typing import Annotated

import typer

from priming.core.commands import ModelArgument, Seed, WeightsOption, task_app

RECIPES = Path(__file__).parent / "recipes"
app = task_app("priming.imagenet.task:ImageTask", RECIPES, "Class-conditional images.")


@app.command()
def sample(
    model: ModelArgument,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", help="A name or a number. May be repeated. By default, all."),
    ] = None,
    num: Annotated[int, typer.Option(min=1, help="Images in all. They take the classes in turn.")] = 100,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="A new folder. By default, one under samples/.")] = None,
    weights: WeightsOption = None,
) -> None:
    """Draw images into OUT/images/, with a sheet of the first ones in OUT/grid.png."""
    from priming.core.distributed import pick_device
    from priming.imagenet import load
    from priming.imagenet.sampling import write_samples

    write_samples(load(model, weights, pick_device()), classes or None, num, seed, out)
