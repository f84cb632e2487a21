"""What a run will cost, found by rehearsing the trainer's own code on tensors that hold no values."""

import copy
import sys
from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

import torch

from priming.core.console import printable
from priming.core.downloads import Download
from priming.core.task import Task
from priming.core.train.flops import AsOnGpu, Ledger
from priming.core.train.loop import describe
from priming.core.train.memory import GPU_SHARE
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from priming.core.train.stage import Stage

GIB = 2**30
META = torch.device("meta")


def plan(task: Task, memory: float = 80) -> dict[str, Any]:
    """Parameters, FLOPs, memory and downloads, for one GPU of `memory` GiB. Nothing is fetched or decoded."""
    task = copy.copy(task)
    task.dataset, task.device = task.outline(), META
    with META:
        model = task.model_type(describe(task))
    result: dict[str, Any] = {
        "parameters": sum(p.numel() for p in model.generator.parameters()),
        "data": {"name": task.dataset.name, "num_samples": len(task.dataset)},
        "memory_limit": int(memory * GIB),
    }
    with AsOnGpu():
        preparation = task.preparation_flops()
        for kind in (Pretrain, Posttrain):
            runs = task.recipe.stage(kind.name).steps
            skipped = {"steps": 0, "flops": 0, "flops_per_update": 0}
            result[kind.name] = (
                _plan_stage(kind(task, model), result["memory_limit"], preparation) if runs else skipped
            )
            preparation = {} if runs else preparation
    result["total_flops"] = result["pretrain"]["flops"] + result["posttrain"]["flops"]
    training = dict.fromkeys(task.downloads(task.needs("posttrain")), "training")
    scoring = [each for each in task.downloads(task.scoring_needs()) if each not in training]
    uses = training | dict.fromkeys(scoring, "evaluation")
    return result | {"downloads": [_describe(each, use) for each, use in uses.items()]}


def _plan_stage(stage: Stage, memory: int, preparation: dict[str, int]) -> dict[str, Any]:
    networks, generator = stage.networks(), stage.model.generator
    stored = chain(generator.parameters(), *(network.parameters() for network in networks.values()))
    weights = sum(x.nbytes for x in stored)  # The generator counts twice, for its average.
    stage.free_memory = lambda: memory - weights
    stage.choose_micro_batch()
    samples = min(stage.micro_batch, stage.batch * (stage.active if isinstance(stage, Posttrain) else 1))
    peak = weights + stage.held_bytes() + int(samples * stage.sample_bytes / GPU_SHARE)

    # Only a replay changes the counts, and few passes are quick to rehearse.
    replays = isinstance(stage, Posttrain) and stage.replays
    stage.micro_batch = stage.together - 1 if isinstance(stage, Posttrain) and replays else sys.maxsize
    once, each = Ledger(networks), Ledger(networks)
    once.costs.update(preparation)
    stage.rehearse(once.charge)
    steps = stage.settings.steps
    for phase in stage.settings.phases():  # An update's cost is the mean over them.
        share = len(phase) / steps
        for step, part in stage.typical(phase).items():
            each.charge(share * part * stage.batch / len(stage.rows), partial(_update, stage, step))
        optimiser = Optimiser(generator, stage.settings.optimiser_at(phase.start)[0], stage.bf16)
        each.charge(share, partial(optimiser.step, 1), "optimiser")
    total = once.costs + Counter({name: steps * flops for name, flops in each.costs.items()})
    return {
        "steps": steps,
        "flops": total.total(),
        "flops_per_update": each.costs.total(),
        "flops_once": once.costs.total(),
        "networks": {
            name: {
                "parameters": sum(p.numel() for p in networks[name].parameters()) if name in networks else 0,
                "flops": flops,
                "flops_per_update": each.costs[name],
            }
            for name, flops in total.most_common()
        },
        "micro_batch": samples,
        "replay": replays,
        "memory": peak,
    }


def _update(stage: Stage, step: int) -> None:
    stage.accumulate(stage.fetch(step), step)


def _describe(download: Download, use: str) -> dict[str, Any]:
    facts = {"name": download.name, "bytes": download.size, "gated": download.gated}
    return facts | {"cached": download.cached() is not None, "for": use}


def format_plan(result: dict[str, Any]) -> str:
    lines = [
        f"{result['parameters']:,} parameters, {result['data']['num_samples']:,} samples of "
        f"{result['data']['name']}, {_si(result['total_flops'], 'FLOPs')} in all"
    ]
    for name in ("pretrain", "posttrain"):
        if not (stage := result[name])["steps"]:
            continue
        heading = f"{name}, {stage['steps']:,} updates"
        lines += ["", f"{heading:44}{'parameters':>14}{'an update':>15}{'in all':>15}"]
        for label, row in (*stage["networks"].items(), ("total", stage)):
            size = f"{row['parameters']:,}" if row.get("parameters") else ""
            costs = "".join(f"{_si(row[key], 'FLOPs'):>15}" for key in ("flops_per_update", "flops"))
            lines.append(f"  {label:42}{size:>14}{costs}")
        lines.append(
            f"  About {stage['memory'] / GIB:.1f} of {result['memory_limit'] / GIB:g} GiB, with at most "
            f"{stage['micro_batch']:,} samples a pass{', replayed' * stage['replay']}."
            + " That does not fit."
            * (stage["memory"] > result["memory_limit"])
        )
    lines += ["", "Downloads:" if result["downloads"] else "Nothing is downloaded."]
    for each in result["downloads"]:
        notes = [f"for {each['for']}", *(word for word in ("gated", "cached") if each[word])]
        size = _si(each["bytes"], "B") if each["bytes"] else "?"
        lines.append(f"  {size:>9}  {each['name']} ({', '.join(notes)})")
    return printable("\n".join(lines))


def _si(value: float, unit: str) -> str:
    power = min((len(str(int(value))) - 1) // 3, 7)
    return f"{value / 1000**power:.4g} {' kMGTPEZ'[power].strip()}{unit}"
