"""The verbs that every task has: their options and help. `actions` does the work, and is imported late."""

import pkgutil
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
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Processes = Annotated[
    int | None, typer.Option(min=1, help="Processes on this machine. By default, one for each GPU.")
]
Init = Annotated[Path | None, typer.Option(help="A model to start from.")]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run folder, a model folder or a checkpoint.")
]
WeightsOption = Annotated[str | None, typer.Option(help="ema or online. By default, the recipe's choice.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the noise.")]

TRAINING_VERBS = {
    "train": "Run both stages. The same command again resumes.",
    "pretrain": "Run stage 1, reconstruction, alone.",
    "posttrain": "Run stage 2, distribution matching, alone, from the model given by --init.",
}


def task_app(task_class: str, recipes_folder: Path, description: str) -> typer.Typer:
    """The common verbs for the `Task` subclass at `"module:Class"`. The task adds its own `sample`."""
    app = typer.Typer(help=description, no_args_is_help=True)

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
        raise typer.Exit(actions.train(pkgutil.resolve_name(task_class), recipes_folder, request, processes))

    for verb, summary in TRAINING_VERBS.items():
        app.command(verb, help=summary)(training)

    @app.command()
    def evaluate(
        model: ModelArgument,
        data: Annotated[Path | None, typer.Option(help="Real data. By default, the run's own.")] = None,
        num: Annotated[int | None, typer.Option(min=4, help="Samples to generate.")] = None,
        seed: Seed = 0,
        weights: WeightsOption = None,
        set_: Set = None,
        json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    ) -> None:
        """Score a model: Fréchet distance in a held-out encoder, precision and recall."""
        from priming.core import actions

        result = actions.score(pkgutil.resolve_name(task_class), model, data, num, seed, weights, set_ or [])
        typer.echo(actions.format_scores(result, json))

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

        typer.echo(actions.format_recipe(pkgutil.resolve_name(task_class), recipes_folder, name), nl=False)

    return app
