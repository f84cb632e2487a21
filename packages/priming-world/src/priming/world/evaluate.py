"""What `evaluate` does: it finds the model, its episodes and its baselines, and says what was scored."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from priming.core import distributed
from priming.core.actions import task_of
from priming.core.console import printable
from priming.core.errors import UserError
from priming.core.evaluation.scorer import FEW, check_held_out
from priming.core.snapshot import is_foreign
from priming.core.train.run_folder import RunFolder, run_around
from priming.world import scoring
from priming.world.data import Windows
from priming.world.judges import FVD_FRAMES, Judges
from priming.world.model import WorldModel
from priming.world.rollout import Predictor, Rollouts, flow, last_frame
from priming.world.task import WorldTask

SPLITS = {
    "held-out": "held out",
    "training": "the training data, as there is no other",
    "unknown": "may overlap the training data",
}


class Request(NamedTuple):
    """The options of `evaluate`. Those that are settings are among the `assignments`."""

    model: Path
    data: Path | None
    stage1: Path | None
    i3d: Path | None
    seed: int
    weights: str | None
    guidance: float | None
    assignments: list[str]
    json: bool

    def arguments(self) -> list[str]:
        options = {name: getattr(self, name) for name in self._fields[1:-2]}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        given += [f"--set={assignment}" for assignment in self.assignments] + ["--json"] * self.json
        return ["world", "evaluate", *given, "--", str(self.model)]


def as_assignments(metrics: list[str] | None, baselines: list[str] | None, num: int | None) -> list[str]:
    lists = {
        key: [name for each in given for name in each.lower().replace(",", " ").split() if name != "none"]
        for key, given in {"metrics": metrics, "baselines": baselines}.items()
        if given
    }
    settings = lists | ({"episodes": num} if num else {})
    return [f"evaluate.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def open_model(
    source: Path, weights: str | None, guidance: float | None, data: Path | None, assignments: list[str]
) -> tuple[WorldTask, WorldModel]:
    """A model on the CPU, and the task that reads episodes as it takes them."""
    for assignment in assignments:
        if not assignment.strip().startswith(("evaluate", "data", "device", "model.vae.")):
            raise UserError(
                f"Here --set takes only evaluate.*, data.*, device and model.vae.*, not {assignment!r}."
            )
    model = WorldModel.load(source, weights, guidance=guidance)
    task = task_of(WorldTask, source, model.config, data, assignments)
    model.codec = task.new_codec()
    return task, model


def run(request: Request, processes: int | None) -> int:
    """Print the scores, and return the exit status."""
    task, model = open_model(
        request.model, request.weights, request.guidance, request.data, request.assignments
    )
    settings = task.recipe.evaluate
    check_held_out(settings, model)
    task.check_drives(model)
    first = stage_one(request, task, model) if {"stage1", "flow"} & {*settings.baselines} else None
    judges, windows = Judges(task, request.i3d), task.held_out_for(model, settings.episodes)
    processes = min(processes or distributed.visible(task.device), len(windows.clips))
    if processes > 1 and not distributed.under_torchrun():
        distributed.check_visible(task.device, processes)
        del judges  # What can be wrong has been found here, once, and downloads and the cache are made.
        return distributed.launch(processes, request.arguments())

    known: dict[str, Predictor] = {"last_frame": last_frame, scoring.SHUFFLED: model.generator}
    if first:
        network = first.generator.to(task.device)
        known |= {"stage1": network, "flow": flow(network, settings.flow_steps)}
    predictors: dict[str, Predictor] = {"model": model.generator}
    predictors |= {name: known[name] for name in settings.baselines if name in known}
    rollouts = Rollouts(model.to(task.device), windows, request.seed, settings.chunk)
    with distributed.process_group(task.device):
        scores, leads = scoring.score(rollouts, predictors, judges), distributed.rank() == 0
    if leads:
        times = scoring.time_per_frame(rollouts, predictors)
        rows = {name: scores[name] | times[name] for name in predictors}
        result = {"model": str(request.model), **_describe(task, rollouts, judges, rows)}
        print(json.dumps(result) if request.json else format_scores(result))
    return 0


def stage_one(request: Request, task: WorldTask, model: WorldModel) -> WorldModel | None:
    """The model as it was at the end of stage 1, if that can be found."""
    if request.stage1 is None and model.config["stage"] == "pretrain":
        return model
    path = request.model.expanduser().resolve()
    run = RunFolder(run_around(path))
    own = [file for (stage, _), file in run.checkpoints().items() if stage == 0 and not is_foreign(path)]
    init = task.recipe.init if task.recipe.init and task.recipe.init.exists() else None
    if not (source := request.stage1 or next(reversed(own), init)):
        return None
    found = WorldModel.load(source)
    if not request.stage1 and found.config["stage"] != "pretrain":
        return None
    if key := task.check_init(found.config, model.config):
        raise UserError(f"{source} cannot be this model's stage 1: its {key} differs.")
    return found


def _split(task: WorldTask, model: WorldModel, windows: Windows) -> str:
    """Where the data has no validation split, only the model's own data shows what did not train."""
    same = task.listing.has(model.config["listing"])
    if not windows.held_out:
        return "training" if windows.fingerprint == model.config["data"]["fingerprint"] else "unknown"
    return "held-out" if same or not task.listing.split.carved else "unknown"


def _describe(
    task: WorldTask, rollouts: Rollouts, judges: Judges, rows: dict[str, dict[str, float]]
) -> dict[str, Any]:
    model, windows, notes = rollouts.model, rollouts.windows, []
    clips = len(scoring.video_episodes(rollouts))
    if absent := [name for name in task.recipe.evaluate.baselines if name not in rows]:
        notes.append(f"There is no stage 1 model for {' and '.join(absent)}. Give one with --stage1.")
    if judges.video and clips < 2:
        notes.append(f"{judges.video[0]} needs two episodes of {model.history + FVD_FRAMES} frames or more.")
    if judges.frames and len(windows) < 10_000:
        notes.append(FEW)
    return {
        "metrics": rows["model"],
        "baselines": {name: row for name, row in rows.items() if name != "model"},
        "num_samples": len(windows),
        "num_episodes": len(windows.clips),
        **({"num_clips": clips} if judges.video else {}),
        "chunk": rollouts.chunk,
        "flow_steps": task.recipe.evaluate.flow_steps,
        "seed": rollouts.seed,
        "weights": model.weights,
        **{key: model.config[key] for key in ("stage", "step", "guidance") if key in model.config},
        "device": str(model.device),
        "reference": {
            "name": task.listing.name,
            "split": _split(task, model, windows),
            "resolution": task.resolution,
            "codec": vae.name + " (random weights)" * (not vae.pretrained)
            if (vae := task.recipe.model.vae)
            else "pixels",
        },
        "networks": judges.networks,
        **({"note": " ".join(notes)} if notes else {}),
    }


def format_scores(result: dict[str, Any]) -> str:
    rows, reference = {"model": result["metrics"], **result["baselines"]}, result["reference"]
    widths = {name: max(len(name), 8) + 2 for name in result["metrics"]}
    lines = [
        f"{result['num_samples']:,} frames in chunks of {result['chunk']}, {result['weights']} weights",
        f"{result['num_episodes']:,} episodes of {reference['name']} ({SPLITS[reference['split']]})",
        "",
        " " * 16 + "".join(f"{name:>{width}}" for name, width in widths.items()),
        *(f"{key:16}" + "".join(f"{row[k]:{w}.4g}" for k, w in widths.items()) for key, row in rows.items()),
        "",
        *(f"{name} is measured in {network}." for name, network in result["networks"].items()),
        result.get("note", ""),
    ]
    return printable("\n".join(lines).rstrip())
