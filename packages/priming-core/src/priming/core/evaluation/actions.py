"""What `evaluate` and `stats` do."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from priming.core import distributed
from priming.core.actions import task_of
from priming.core.console import say
from priming.core.errors import UserError
from priming.core.evaluation import references
from priming.core.recipe_files import assign, override, read_recipe, validate
from priming.core.sampling import RECORD
from priming.core.task import Model, Task
from priming.core.train.run_folder import MODEL_FILES


class Request(NamedTuple):
    """The options of `evaluate`. Those that are settings are among the `assignments`."""

    model: Path
    recipe: str | None
    data: Path | None
    num: int | None
    seed: int
    weights: str | None
    assignments: list[str]
    json: bool

    def arguments(self) -> list[str]:
        options = {name: getattr(self, name) for name in ("recipe", "data", "num", "seed", "weights")}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        given += [f"--set={assignment}" for assignment in self.assignments] + ["--json"] * self.json
        return ["evaluate", *given, "--", str(self.model)]


def as_assignments(metrics: list[str] | None, seeds: int | None, reference: str | None) -> list[str]:
    kind = "reference" if reference in ("auto", "data", "published") else "stats"
    names = [name.strip().lower() for each in metrics or () for name in each.split(",")]
    settings = {"metrics": names, "seeds": seeds, kind: reference}
    return [f"evaluate.{key}={json.dumps(x, ensure_ascii=False)}" for key, x in settings.items() if x]


def evaluate(kind: type[Task], recipes: Path, request: Request, processes: int | None) -> int:
    """Print the scores, and return the exit status."""
    task, model = _open(kind, recipes, request)
    keys = {assignment.partition("=")[0].strip() for assignment in request.assignments}
    if (request.data or "evaluate.reference" in keys) and "evaluate.stats" not in keys:
        settings = task.recipe.evaluate.model_copy(update={"stats": None})  # The options outrank the recipe.
        task = kind(task.recipe.model_copy(update={"evaluate": settings}))
    processes = processes or distributed.visible(task.device)
    if processes > 1 and not distributed.under_torchrun():
        distributed.check_visible(task.device, processes)
        task.device = distributed.pick_device("cpu")
        task.scorer(model)  # What can be wrong is found here, once, and downloads are made once.
        return distributed.launch(processes, [kind.model_type.task, *request.arguments()])
    scorer, samples = task.scorer(model), None
    if model is None:
        table = assign(task.recipe.to_table(), "data.path", str(_images_in(request.model)))
        samples = kind(validate(table, kind.recipe_type)).dataset
    with distributed.process_group(task.device):
        if model is not None:
            seeds = range(request.seed, request.seed + task.recipe.evaluate.seeds)
            result = scorer.score_model(model.to(task.device), seeds)
        else:
            assert samples is not None
            result = scorer.score_samples(samples, request.num)
        result = {"model": str(request.model), **result}
        if distributed.rank() == 0:
            print(json.dumps(result) if request.json else scorer.format(result))
    return 0


def _images_in(folder: Path) -> Path:
    """`sample` writes its sheet beside the images."""
    return folder / "images" if (folder.expanduser() / RECORD).is_file() else folder


def _open(kind: type[Task], recipes: Path, request: Request) -> tuple[Task, Model | None]:
    """The task whose recipe says how to score, and the model unless MODEL is a folder of samples."""
    for assignment in request.assignments:
        if not assignment.strip().startswith(("evaluate", "data", "device")):
            raise UserError(f"evaluate can --set only evaluate.*, data.* and device, not {assignment!r}.")
    assignments = request.assignments + [f"evaluate.num={request.num}"] * bool(request.num)
    source, table = request.model.expanduser(), read_recipe(request.recipe or "small", recipes)
    is_model = not source.is_dir() or any((source / name).exists() for name in (*MODEL_FILES, "recipe.toml"))
    if not is_model and (found := kind.recipe_for_samples(table, _images_in(source))):
        found = assign(found, "data.path", str(request.data)) if request.data else found
        recipe = validate(override(found, assignments), kind.recipe_type)
        named = request.recipe or recipe.data.path or recipe.evaluate.stats
        if not named and recipe.evaluate.reference != "published":
            raise UserError(f"Say what to score {source} against, with --data, --reference or --recipe.")
        return kind(recipe), None
    model = kind.model_type.load(source, request.weights)
    protocol: dict[str, Any] = {"evaluate": table["evaluate"]} if request.recipe else {}
    return task_of(kind, source, model.config, request.data, assignments, protocol), model


def write_stats(task: Task, out: Path, metric: str, held_out: bool, num: int | None) -> None:
    metrics = {name: m.judges[0] for name, m in task.metrics(None).items() if len(m.judges) == 1}
    if metric not in metrics:
        raise UserError(f"stats takes one --metric of: {', '.join(metrics)}.")
    if (out := out.expanduser()).exists():
        raise UserError(f"{out} exists. Nothing was changed. Use another --out.")
    view = metrics[metric].view
    encoders = {view: view.encoder.build(task.device)}
    dataset = task.open_dataset(held_out)
    with distributed.process_group(task.device):
        reference = references.measure(task, dataset, encoders, {view}, num or len(dataset))[view]
        if distributed.rank() == 0:
            references.save(out, view, reference)
    say(f"Wrote the statistics of {reference.summary.count:,} images in {view.encoder.label} to {out}")
