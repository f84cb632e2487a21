"""The verbs that every task has: their options and help. `actions` does the work, and is imported late."""

import pkgutil
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from priming.core.recipe_files import read_recipe, recipe_names

RecipeOption = Annotated[
    str | None,
    typer.Option("--recipe", help="A recipe's name or a TOML file. By default demo, or small with --data."),
]
Data = Annotated[Path | None, typer.Option(help="Your own data.")]
Out = Annotated[Path | None, typer.Option(help="The run's folder. By default, one under runs/.")]
SamplesOut = Annotated[Path | None, typer.Option(help="A new folder. By default, one under samples/.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Processes = Annotated[
    int | None, typer.Option(min=1, help="Processes on this machine. By default, one for each GPU.")
]
Init = Annotated[Path | None, typer.Option(help="A model to start from.")]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run folder, a model folder, a checkpoint or a hub id.")
]
WeightsOption = Annotated[str | None, typer.Option(help="ema or online. By default, the recipe's choice.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the noise.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

TRAINING_VERBS = {
    "train": "Run both stages. The same command again resumes.",
    "pretrain": "Run stage 1, reconstruction, alone.",
    "posttrain": "Run stage 2, distribution matching, alone, from the model given by --init.",
}


def task_app(task_class: str, recipes_folder: Path, description: str) -> typer.Typer:
    """The common verbs for the `Task` subclass at `"module:Class"`. One that it adds replaces ours."""
    app = typer.Typer(help=description, no_args_is_help=True)
    kind = partial(pkgutil.resolve_name, task_class)

    def training(
        context: typer.Context,
        recipe: RecipeOption = None,
        data: Data = None,
        out: Out = None,
        set_: Set = None,
        processes: Processes = None,
        init: Init = None,
    ) -> None:
        from priming.core import actions

        request = actions.Request(str(context.info_name), recipe, data, out, set_ or [], init)
        raise typer.Exit(actions.train(kind(), recipes_folder, request, processes))

    for verb, summary in TRAINING_VERBS.items():
        app.command(verb, help=summary)(training)

    @app.command()
    def sample(
        model: ModelArgument,
        num: Annotated[int, typer.Option(min=1, help="Samples in all.")] = 100,
        seed: Seed = 0,
        out: SamplesOut = None,
        data: Annotated[Path | None, typer.Option(help="Data to take the conditions from.")] = None,
        weights: WeightsOption = None,
    ) -> None:
        """Draw samples into OUT/samples.npy, with the task's picture of the model in OUT/grid.png."""
        from priming.core import actions

        actions.sample(kind(), model, weights, data, num, seed, out)

    @app.command()
    def export(
        model: ModelArgument,
        out: Annotated[Path, typer.Option(help="A new folder.")],
        score: Annotated[bool, typer.Option(help="Score the model for its card.")] = True,
        data: Annotated[
            Path | None, typer.Option(help="To score against. By default, the run's own.")
        ] = None,
        num: Annotated[int | None, typer.Option(min=4, help="Samples to score.")] = None,
        program: Annotated[
            bool, typer.Option("--program", help="Add the generator by torch.export.")
        ] = False,
    ) -> None:
        """Write a folder for the Hugging Face Hub: weights, config and a model card."""
        from priming.core.export import export

        export(kind(), model, out, data, num, score, program)

    @app.command()
    def evaluate(
        model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model, or a folder of samples.")],
        data: Annotated[Path | None, typer.Option(help="Real data. By default, the run's own.")] = None,
        metric: Annotated[list[str] | None, typer.Option(help="Such as fd or fid. May be repeated.")] = None,
        reference: Annotated[
            str | None, typer.Option(help="data, published, an .npz file, or a folder of them.")
        ] = None,
        recipe: Annotated[str | None, typer.Option(help="Score as this recipe does.")] = None,
        num: Annotated[int | None, typer.Option(min=4, help="Samples to score.")] = None,
        seed: Seed = 0,
        seeds: Annotated[int | None, typer.Option(min=1, help="Average over this many seeds.")] = None,
        weights: WeightsOption = None,
        set_: Set = None,
        processes: Processes = None,
        json: Json = False,
    ) -> None:
        """Score a model: by default, Fréchet distance in a held-out encoder, precision and recall."""
        from priming.core.evaluation import actions

        assignments = actions.as_assignments(metric, seeds, reference) + (set_ or [])
        request = actions.Request(model, recipe, data, num, seed, weights, assignments, json)
        raise typer.Exit(actions.evaluate(kind(), recipes_folder, request, processes))

    @app.command()
    def stats(
        out: Annotated[Path, typer.Option(help="A new .npz file.")],
        data: Data = None,
        recipe: RecipeOption = None,
        metric: Annotated[str, typer.Option(help="fd or fid.")] = "fd",
        held_out: Annotated[bool, typer.Option("--held-out", help="Use the held-out split.")] = False,
        num: Annotated[int | None, typer.Option(min=4, help="By default, all the samples.")] = None,
        set_: Set = None,
    ) -> None:
        """Measure real data once, as a --reference for evaluate."""
        from priming.core.actions import read_task
        from priming.core.evaluation import actions

        assignments = actions.as_assignments([metric], None, "data") + (set_ or [])
        task = read_task(kind(), recipes_folder, recipe, data, assignments)
        actions.write_stats(task, out, metric.lower(), held_out, num)

    @app.command()
    def prepare(recipe: RecipeOption = None, data: Data = None, set_: Set = None) -> None:
        """Build the data's cache ahead of training. The same command again resumes."""
        from priming.core import actions

        actions.prepare(kind(), recipes_folder, recipe, data, set_ or [])

    @app.command()
    def plan(
        recipe: RecipeOption = None,
        data: Data = None,
        set_: Set = None,
        memory: Annotated[float, typer.Option(min=0.001, max=1e6, help="Of one GPU, in GiB.")] = 80,
        json: Json = False,
    ) -> None:
        """Say what a run will cost and download. This downloads and trains nothing."""
        from priming.core.actions import read_task
        from priming.core.train import plan

        result = plan.plan(read_task(kind(), recipes_folder, recipe, data, set_ or []), memory)
        typer.echo(dumps(result) if json else plan.format_plan(result))

    @app.command()
    def recipes(name: Annotated[str | None, typer.Argument(help="Print this one in full.")] = None) -> None:
        """List the recipes, or print one."""
        if name is None:
            names = recipe_names(recipes_folder)
            for each in names:
                summary = read_recipe(each, recipes_folder).get("description", "")
                typer.echo(f"{each:{max(map(len, names))}}  {summary}")
            return
        from priming.core import actions

        typer.echo(actions.format_recipe(kind(), recipes_folder, name), nl=False)

    return app
