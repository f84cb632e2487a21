"""What the common verbs do: from options to a task, and from results to text."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import torch

from priming.core import distributed
from priming.core.console import printable, say
from priming.core.errors import UserError
from priming.core.evaluation import evaluate
from priming.core.recipe_files import assign, override, read_recipe, validate
from priming.core.snapshot import Snapshot
from priming.core.task import Task
from priming.core.train import loop
from priming.core.train.run_folder import RunFolder, is_run_recipe
from priming.core.train.signals import Interrupted


class Request(NamedTuple):
    """A training command's options."""

    verb: str
    recipe: str | None
    data: Path | None
    out: Path | None
    assignments: list[str]
    init: Path | None

    def arguments(self) -> list[str]:
        options = {"recipe": self.recipe, "data": self.data, "out": self.out, "init": self.init}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        return [self.verb, *given, *(f"--set={assignment}" for assignment in self.assignments)]


def plan_run(kind: type[Task], recipes: Path, request: Request) -> tuple[Task, Path]:
    """The task under the recipe that the options add up to, and its folder."""
    verb, init, name = request.verb, request.init, kind.model_type.task
    own_data = request.data or any(a.partition("=")[0].strip() == "data.path" for a in request.assignments)
    source = request.recipe or ("small" if own_data else "demo")
    parts = [name, Path(source).stem, request.data and request.data.resolve().name, init and verb]
    out = (request.out or Path("runs") / "-".join(part for part in parts if part)).expanduser()

    table = read_recipe(source, recipes)
    continues = (
        init is not None
        and init.expanduser().resolve() == out.resolve()
        and bool(RunFolder(out).checkpoints())
    )
    if init is not None:
        config = Snapshot.load(init, name).config
        if request.recipe is None:  # Then the model's own settings are the ones that suit it.
            table = _recipe_of(init, config, request.data)
            table.pop("init", None)
        table["model"] = config["architecture"]
        if continues:
            table["pretrain"] = config["recipe"]["pretrain"]
        else:
            table = assign(table, "init", str(init))
    table = override(table, request.assignments)
    if request.data is not None:
        table = assign(table, "data.path", str(request.data))
    if verb == "posttrain" and not continues:
        if "init" not in table:
            raise UserError(
                "posttrain needs --init MODEL. For random weights, use: train --set pretrain.steps=0"
            )
        table = assign(table, "pretrain.steps", 0)
    recipe = validate(table, kind.recipe_type)
    stages = ("pretrain",) if verb == "pretrain" else ("pretrain", "posttrain")
    if not any(recipe.stage(stage).steps for stage in stages):
        raise UserError(f"There is nothing to train: {' and '.join(f'{s}.steps = 0' for s in stages)}.")
    return kind(recipe), out


def train(kind: type[Task], recipes: Path, request: Request, processes: int | None) -> int:
    """Carry out `train`, `pretrain` or `posttrain`, and return the exit status."""
    task, out = plan_run(kind, recipes, request)
    last = "pretrain" if request.verb == "pretrain" else "posttrain"
    if request.data and not (request.recipe or request.init) and task.device.type == "cpu" and task.dataset:
        say("The default recipe for your own data is sized for a GPU. On a CPU, --recipe demo takes minutes.")
    if not distributed.under_torchrun():
        if processes is None:
            gpus = torch.cuda.device_count() if task.device.type == "cuda" else 1
            processes = min(gpus, *loop.rows_to_share(task, last).values())
        if processes > 1:
            # What can be wrong is found here, once, and not by every process.
            loop.check_processes(task, last, processes)
            if task.device.type == "cuda" and processes > torch.cuda.device_count():
                raise UserError(f"--processes {processes} is more than the visible GPUs.")
            with RunFolder(out).locked():
                loop.Trainer(task, RunFolder(out)).find_start()
            return distributed.launch(processes, [kind.model_type.task, *request.arguments()])
    try:
        picture = loop.train(task, out, last)
    except Interrupted as stop:
        say(f"{stop} The run is saved in {out}, and the same command resumes it.")
        return 128 + stop.number

    command, folder = f"priming {kind.model_type.task}", shlex.quote(str(out))
    say(f"Done. The run is in {out}", "bold")
    say(f"  samples   {picture}\n  curves    {out / 'progress.png'}\n  model     {out / 'model'}")
    say("Next:", "bold")
    if last == "pretrain":
        say(f"  {command} posttrain --init {folder} --out {folder}")
    else:
        say(f"  {command} sample {folder}\n  {command} evaluate {folder}")
    return 0


def score(
    kind: type[Task],
    source: Path,
    data: Path | None,
    num: int | None,
    seed: int,
    weights: str | None,
    assignments: list[str],
) -> dict[str, Any]:
    for assignment in assignments:
        if not assignment.strip().startswith(("evaluate", "data", "device")):
            raise UserError(f"evaluate can --set only evaluate.*, data.* and device, not {assignment!r}.")
    model = kind.model_type.load(source, weights)
    table = _recipe_of(source, model.config, data) | {"device": "auto", "model": model.config["architecture"]}
    task = kind(validate(override(table, assignments), kind.recipe_type))
    return {"model": str(source), **evaluate(task, model.to(task.device), num, seed)}


def format_scores(result: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(result)
    metrics, reference = result["metrics"], result["reference"]
    splits = {
        "training": "the training data",
        "held-out": "held out",
        "unknown": "may overlap the training data",
    }
    split = splits[reference["split"]]
    lines = [
        f"Fréchet distance  {metrics['fd']:.4g}",
        f"precision         {metrics['precision']:.3f}",
        f"recall            {metrics['recall']:.3f}",
        f"samples           {result['num_samples']:,}, from the {result['weights']} weights",
        f"reference         {reference['num_samples']:,} of {reference['name']} ({split})",
        f"encoder           {result['encoder']['name']} (held out)",
        result.get("note", ""),
    ]
    return printable("\n".join(lines).rstrip())


def format_recipe(kind: type[Task], recipes: Path, name: str) -> str:
    return tomli_w.dumps(validate(read_recipe(name, recipes), kind.recipe_type).to_table())


def _recipe_of(source: Path, config: dict[str, Any], data: Path | None) -> dict[str, Any]:
    """A model's recipe. Paths are not stored with a model, so they come from the run folder around it."""
    table = config["recipe"]
    path = source.expanduser().resolve()
    folder = path.parent if path.is_file() else path
    file = (folder.parent if folder.name in ("model", "checkpoints") else folder) / "recipe.toml"
    if is_run_recipe(file):
        table = read_recipe(file, file.parent)
    if data is not None:
        return assign(table, "data.path", str(data))
    if not config["data"]["packaged"] and "path" not in table["data"]:
        raise UserError(f"{source} does not say where its data is. Give --data.")
    return dict(table)
