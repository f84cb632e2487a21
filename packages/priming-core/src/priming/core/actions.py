"""What the training verbs do, and how options become a task."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tomli_w

from priming.core import distributed
from priming.core.console import say
from priming.core.downloads import locate_model
from priming.core.errors import UserError
from priming.core.recipe_files import assign, override, read_recipe, validate, without_paths
from priming.core.sampling import claim_folder
from priming.core.snapshot import is_foreign
from priming.core.storage import atomic, checksum
from priming.core.task import Task
from priming.core.train import loop
from priming.core.train.run_folder import RunFolder, is_run_recipe, run_around
from priming.core.train.signals import Interrupted

AnyTask = TypeVar("AnyTask", bound=Task)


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
    source = request.recipe or default_recipe(request.data, request.assignments)
    parts = [name, Path(source).stem, request.data and request.data.resolve().name, init and verb]
    out = (request.out or Path("runs") / "-".join(part for part in parts if part)).expanduser()

    table = read_recipe(source, recipes)
    continues = (
        init is not None
        and init.expanduser().resolve() == out.resolve()
        and bool(RunFolder(out).checkpoints())
    )
    if init is not None:
        config = kind.model_type.snapshot(init).config
        if request.recipe is None:  # Then the model's own settings are the ones that suit it.
            table = recipe_of(init, config, request.data)
            table.pop("init", None)
        table["model"] = config["architecture"]
        if continues:
            table["pretrain"] = config["recipe"]["pretrain"]
        else:
            table = assign(table, "init", str(locate_model(init)))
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
    if not recipe.stages(stages[-1]):
        raise UserError(f"There is nothing to train: {' and '.join(f'{s}.steps = 0' for s in stages)}.")
    return kind(recipe), out


def train(kind: type[Task], recipes: Path, request: Request, processes: int | None) -> int:
    """Carry out `train`, `pretrain` or `posttrain`, and return the exit status."""
    task, out = plan_run(kind, recipes, request)
    last = "pretrain" if request.verb == "pretrain" else "posttrain"
    if request.data and not (request.recipe or request.init) and task.device.type == "cpu" and task.outline():
        say("The default recipe for your own data is sized for a GPU. On a CPU, --recipe demo takes minutes.")
    if not distributed.under_torchrun():
        if processes is None:
            processes = min(distributed.visible(task.device), *loop.rows_to_share(task, last).values())
        if processes > 1:
            # What can be wrong is found here, once, and not by every process.
            loop.check_processes(task, last, processes)
            distributed.check_visible(task.device, processes)
            with RunFolder(out).locked():
                loop.Trainer(task, RunFolder(out), last).find_start()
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


def prepare(
    kind: type[Task], recipes: Path, name: str | None, data: Path | None, assignments: list[str]
) -> None:
    task = read_task(kind, recipes, name, data, assignments)
    distinct = {each.fingerprint: each for each in (task.dataset, task.open_dataset(held_out=True))}
    for dataset in distinct.values():
        say(f"Ready: {len(dataset):,} samples of {dataset.name}")


def sample(
    kind: type[Task],
    source: Path,
    weights: str | None,
    data: Path | None,
    num: int,
    seed: int,
    out: Path | None,
) -> None:
    """For a task with no `sample` of its own."""
    model = kind.model_type.load(source, weights)
    task = task_of(kind, source, model.config, data, [])
    real = task.open_dataset(held_out=True) if data else None
    record = {"model": checksum(model.generator.state_dict()), "data": real and real.fingerprint}
    out = claim_folder(out, record | {"num": num, "seed": seed})
    batches = task.samples_like(model.to(task.device), real, num, seed, range(num))
    with atomic(out / "samples.npy") as temporary, temporary.open("wb") as file:
        np.save(file, np.concatenate([batch.cpu() for batch in batches]))
    task.preview(model, out / "grid.png")
    say(f"Wrote {num:,} samples and a picture to {out}")


def read_task(
    kind: type[Task], recipes: Path, name: str | None, data: Path | None, assignments: list[str]
) -> Task:
    table = override(read_recipe(name or default_recipe(data, assignments), recipes), assignments)
    return kind(validate(assign(table, "data.path", str(data)) if data else table, kind.recipe_type))


def default_recipe(data: Path | None, assignments: list[str]) -> str:
    return "small" if data or any(a.partition("=")[0].strip() == "data.path" for a in assignments) else "demo"


def format_recipe(kind: type[Task], recipes: Path, name: str) -> str:
    return tomli_w.dumps(validate(read_recipe(name, recipes), kind.recipe_type).to_table())


def recipe_of(source: Path, config: dict[str, Any], data: Path | None) -> dict[str, Any]:
    """A model's recipe. Paths are not stored with a model, so they come from the run folder around it."""
    # A model may be anyone's, so it does not choose what is read here, or where figures are sent.
    table = without_paths(config["recipe"]) | {"trackers": []}
    path = source.expanduser().resolve()
    file = run_around(path) / "recipe.toml"
    if is_run_recipe(file) and not is_foreign(path):
        table = read_recipe(file, file.parent)
    table = assign(table | {"model": config["architecture"]}, "data.packaged", config["data"]["packaged"])
    return assign(table, "data.path", str(data)) if data else table


def task_of(
    kind: type[AnyTask],
    source: Path,
    config: dict[str, Any],
    data: Path | None,
    assignments: list[str],
    tables: dict[str, Any] | None = None,
) -> AnyTask:
    """The task that a model was trained under, on this machine's device. `tables` replace its recipe's."""
    table = recipe_of(source, config, data) | {"device": "auto"} | (tables or {})
    return kind(validate(override(table, assignments), kind.recipe_type))
