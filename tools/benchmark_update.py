"""Time the updates of a recipe, on random weights and offline. Prints one JSON object for each stage.

    python tools/benchmark_update.py --recipe b-160 --set pretrain.batch=128 --set posttrain.groups=2

That is one GPU's share of the paper's eight. Stage 2 is also timed against `baseline.py`.
"""

import json
import pkgutil
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Annotated, Any

import torch
import typer
from baseline import plain_update

from priming.core import actions
from priming.core.data.prefetch import prefetch
from priming.core.precision import tf32
from priming.core.recipe_files import validate
from priming.core.train.compiling import uncompile
from priming.core.train.ema import update_average
from priming.core.train.loop import describe
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from priming.core.train.stage import Stage

TASKS = {"imagenet": "priming.imagenet.task:ImageTask"}
GIB = 2**30


def untrained(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: key != "pretrained" and untrained(item) for key, item in value.items()}
    return [untrained(item) for item in value] if isinstance(value, list) else value


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_gib(device: torch.device) -> float | None:
    """Since the last call."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / GIB


def measure(stage: Stage, updates: int, baseline: bool, profile: bool) -> dict[str, Any]:
    generator = stage.model.generator
    optimiser = Optimiser(generator, stage.settings.optimiser, stage.bf16)
    result: dict[str, Any] = {"stage": stage.name, "start_seconds": seconds(partial(stage.start, None))}
    waits = []

    def finish() -> None:
        optimiser.clip().item()
        optimiser.step(0)
        update_average(generator, generator, 0.999)

    def gradient(work: Callable[[], object]) -> torch.Tensor:
        work()
        found = torch.cat([p.grad.flatten().cpu() for p in generator.parameters() if p.grad is not None])
        generator.zero_grad()
        return found

    with closing(prefetch(stage.fetch, range(updates + 3), stage.recipe.data.workers)) as batches:

        def update(step: int) -> None:
            start, fetched = time.perf_counter(), next(batches)
            waits.append(time.perf_counter() - start)
            stage.accumulate(fetched, step)
            finish()

        result["first_seconds"] = seconds(partial(update, 0))
        update(1)
        peak_gib(stage.device)
        times = [seconds(partial(update, step)) for step in range(2, updates + 2)]
        result |= {"seconds": statistics.median(times), "waiting_share": sum(waits[2:]) / sum(times)}
        result |= {"peak_gib": peak_gib(stage.device), "micro_batch": stage.micro_batch}
        if profile:
            with torch.profiler.profile() as profiler:
                seconds(partial(update, updates + 2))
            order = "self_device_time_total" if stage.device.type == "cuda" else "self_cpu_time_total"
            typer.echo(profiler.key_averages().table(order, 45, max_name_column_width=90), err=True)
    if not isinstance(stage, Posttrain):
        return result
    result["replay"] = stage.replays
    if baseline:
        ours = gradient(lambda: stage.accumulate(stage.fetch(0), 0))
        uncompile(stage.model)
        uncompile(stage.matching)
        theirs = gradient(partial(plain_update, stage, 0))
        plain = statistics.median(
            seconds(lambda s=s: (plain_update(stage, s), finish())) for s in range(2, 4)
        )
        result |= {"baseline_seconds": plain, "baseline_peak_gib": peak_gib(stage.device)}
        result |= {
            "ratio": plain / result["seconds"],
            "gradient_error": float((ours - theirs).norm() / theirs.norm()),
        }
    return result


def main(
    task: str = "imagenet",
    recipe: str = "small",
    set_: Annotated[list[str] | None, typer.Option("--set")] = None,
    stage: list[str] = ["pretrain", "posttrain"],  # noqa: B006
    updates: int = 5,
    baseline: bool = True,
    profile: Annotated[bool, typer.Option(help="Also print where one update's time goes.")] = False,
    memory: Annotated[float | None, typer.Option(help="Use only this many GiB of the GPU.")] = None,
) -> None:
    kind, recipes = pkgutil.resolve_name(TASKS[task]), pkgutil.resolve_name(f"priming.{task}.cli:RECIPES")
    table = actions.read_task(
        kind, recipes, recipe, None, ["data.packaged=true", *(set_ or [])]
    ).recipe.to_table()
    parts = kind(validate(untrained(table), kind.recipe_type))
    torch.manual_seed(0)
    model, on_gpu = kind.model_type(describe(parts)).to(parts.device), parts.device.type == "cuda"
    for weight in model.generator.parameters():
        if not weight.any():  # Or all samples would be alike, which is an easy problem for a solver.
            torch.nn.init.normal_(weight, std=0.02)
    if memory:
        torch.cuda.set_per_process_memory_fraction(memory * GIB / torch.cuda.mem_get_info()[1])
    for each in (Pretrain, Posttrain):
        if each.name in stage:
            with tf32(parts.recipe.precision != "fp32"):
                result = measure(each(parts, model), updates, baseline, profile)
            uncompile(model)
            print(
                json.dumps({"device": torch.cuda.get_device_name() if on_gpu else "cpu", **result}),
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
