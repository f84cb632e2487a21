"""`priming imagenet`: the common verbs, `sample`, and two analyses."""

from pathlib import Path
from typing import Annotated

import typer

from priming.core.commands import ModelArgument, SamplesOut, Seed, Set, WeightsOption, task_app
from priming.core.settings import CLIP

RECIPES = Path(__file__).parent / "recipes"
app = task_app("priming.imagenet.task:ImageTask", RECIPES, "Class-conditional images.")
Classes = Annotated[
    list[str] | None, typer.Option("--class", help="A name or a number. May be repeated. By default, all.")
]
Data = Annotated[Path | None, typer.Option(help="The training data. By default, the run's own.")]


@app.command()
def sample(
    model: ModelArgument,
    classes: Classes = None,
    num: Annotated[int, typer.Option(min=1, help="Images in all. They take the classes in turn.")] = 100,
    seed: Seed = 0,
    out: SamplesOut = None,
    weights: WeightsOption = None,
) -> None:
    """Draw images into OUT/images/, with a sheet of the first ones in OUT/grid.png."""
    from priming.core.distributed import pick_device
    from priming.imagenet import load
    from priming.imagenet.sampling import write_samples

    write_samples(load(model, weights, pick_device()), classes or None, num, seed, out)


@app.command()
def neighbours(
    model: ModelArgument,
    data: Data = None,
    classes: Classes = None,
    num: Annotated[int, typer.Option(min=1, max=200, help="Samples, one to a row.")] = 20,
    nearest: Annotated[int, typer.Option(min=1, max=32, help="Training images beside each.")] = 4,
    encoder: Annotated[str, typer.Option(help="An open_clip model.")] = CLIP,
    seed: Seed = 0,
    out: SamplesOut = None,
    weights: WeightsOption = None,
    set_: Set = None,
) -> None:
    """Check for memorisation: show each sample beside the most similar training images of its class."""
    from priming.core.actions import task_of
    from priming.imagenet import load
    from priming.imagenet.neighbours import write_neighbours
    from priming.imagenet.task import ImageTask

    loaded = load(model, weights)
    task = task_of(ImageTask, model, loaded.config, data, set_ or [])
    write_neighbours(task, loaded.to(task.device), classes, num, nearest, seed, encoder, out)


@app.command()
def align(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="A run folder stands for its stage 1 checkpoints."),
    ],
    data: Data = None,
    recipe: Annotated[str | None, typer.Option(help="Take stage 2's encoders from this recipe.")] = None,
    branch: Annotated[
        list[str] | None, typer.Option(help="A pattern such as '*/mean'. By default, up to 12 branches.")
    ] = None,
    classes: Annotated[int, typer.Option(min=1, help="How many classes to average over.")] = 8,
    num: Annotated[int, typer.Option(min=4, help="Samples of each class.")] = 512,
    rank: Annotated[int, typer.Option(min=1, help="Directions in the basis.")] = 64,
    probes: Annotated[
        int, typer.Option(min=2, help="Samples of each class whose Jacobian is measured.")
    ] = 64,
    weights: Annotated[str, typer.Option(help="ema or online.")] = "online",
    out: SamplesOut = None,
    set_: Set = None,
) -> None:
    """Measure how well each checkpoint's Jacobian lines up with what stage 2 asks of it, and plot that."""
    from priming.core.actions import task_of
    from priming.core.console import printable
    from priming.core.recipe_files import read_recipe
    from priming.imagenet.align import Budget, checkpoints, write_alignment
    from priming.imagenet.task import ImageTask

    sources = list(checkpoints(models))
    config = ImageTask.model_type.snapshot(sources[0]).config
    tables = {key: read_recipe(recipe, RECIPES)[key] for key in ("posttrain", "evaluate")} if recipe else None
    task = task_of(ImageTask, sources[0], config, data, set_ or [], tables)
    for each in write_alignment(
        task, sources, weights, branch or [], Budget(classes, num, rank, probes), out
    ):
        typer.echo(
            printable(
                each["model"] + "".join(f"\n  {x:8.3g}  {name}" for name, x in each["alignment"].items())
            )
        )
