"""Time the updates of a recipe, on random weights and offline. Prints one JSON object for each stage.

    python tools/benchmark_update.py --recipe b-160 --set pretrain.batch=128 --set posttrain.groups=2

That is one GPU's share of the paper's eight. Stage 2 is also timed against `baseline.py`.
"""

import statistics
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from baseline import make_plain, plain_update, uncached
from untrained import GIB, now, open_task, peak_gib, random_model, report, scratch, seconds

from priming.core.cli import use_huge_pages
from priming.core.data.prefetch import prefetch
from priming.core.precision import tf32
from priming.core.recipe import Recipe
from priming.core.train.compiling import uncompile
from priming.core.train.ema import update_average
from priming.core.train.flops import Ledger
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from priming.core.train.stage import Stage


def measure(stage: Stage, updates: int, baseline: bool, profile: bool) -> dict[str, Any]:
    """The rate is 0, so every update has the same weights, and gradients can be compared at any time."""
    generator = stage.model.generator
    optimiser = Optimiser(generator, stage.settings.optimiser, stage.bf16)
    result: dict[str, Any] = {"stage": stage.name, "start_seconds": seconds(partial(stage.start, None))}
    waits, gradients, hold = [], [], getattr(stage.settings, "hold", 1)
    updates *= hold  # The first update of held groups costs more than the rest.

    def finish(keep: bool = False) -> None:
        if keep:
            gradients.append(
                torch.cat([p.grad.flatten() for p in generator.parameters() if p.grad is not None])
            )
        optimiser.clip().item()
        optimiser.step(0)
        update_average(generator, generator, 0.999)

    def median(update: Callable[[int], object]) -> float:
        times = [seconds(partial(update, step)) for step in range(1, updates + 1)]
        return statistics.median(statistics.fmean(times[i : i + hold]) for i in range(0, updates, hold))

    with closing(prefetch(stage.fetch, range(updates + 1 + hold), stage.recipe.data.workers)) as batches:

        def update(step: int) -> None:
            start, fetched = now(), next(batches)
            waits.append((now() - start) / 1e9)
            stage.accumulate(fetched, step)
            finish(keep=not step)

        result["first_seconds"] = seconds(partial(update, 0))
        peak_gib(stage.device)
        result["seconds"] = median(update)
        result["waiting_share"] = statistics.fmean(waits[1:]) / result["seconds"]
        result |= {"peak_gib": peak_gib(stage.device), "micro_batch": stage.micro_batch}
        phases = Ledger(stage.networks(), lambda: nullcontext(now))
        with torch.profiler.profile() if profile else nullcontext() as profiler:
            for step, fetched in enumerate(batches, updates + 1):
                phases.charge(1 / hold, partial(stage.accumulate, fetched, step))
                phases.charge(1 / hold, finish, "optimiser")
        result["phases"] = {name: round(cost / 1e9, 4) for name, cost in phases.costs.most_common()}
        if profiler:
            order = "self_device_time_total" if stage.device.type == "cuda" else "self_cpu_time_total"
            typer.echo(profiler.key_averages().table(order, 30, max_name_column_width=60), err=True)
    uncompile(stage.model)
    if not isinstance(stage, Posttrain):
        return result
    result |= {"replay": stage.replays, "reference": stage.settings.reference, "hold": hold}
    if baseline:
        make_plain(stage)
        load = uncached(stage.task)
        plain_update(stage, load, 0)
        finish(keep=True)
        ours, theirs = gradients
        plain = median(lambda step: (plain_update(stage, load, step), finish()))
        result |= {"baseline_seconds": plain, "baseline_peak_gib": peak_gib(stage.device)}
        result |= {
            "ratio": plain / result["seconds"],
            "gradient_error": float(ours.dist(theirs) / theirs.norm()),
        }
    return result


def exact(recipe: Recipe) -> Recipe:
    stage = recipe.posttrain
    if stage.multistep or stage.objective.kind != "ot":
        raise typer.BadParameter("the baseline is transport at one level. Use --no-baseline.")
    adamw = stage.optimiser.model_copy(update={"name": "adamw"})
    stage = stage.model_copy(
        update={"reference": stage.reference or stage.active, "hold": 1, "optimiser": adamw}
    )
    return recipe.model_copy(update={"posttrain": stage})


def main(
    task: str = "imagenet",
    recipe: str = "small",
    set_: Annotated[list[str] | None, typer.Option("--set")] = None,
    stage: list[str] = ["pretrain", "posttrain"],  # noqa: B006
    updates: Annotated[int, typer.Option(help="waiting_share needs many more than data.workers.")] = 5,
    init: Annotated[
        Path | None, typer.Option(help="A model to time, with trained encoders. They make the solver work.")
    ] = None,
    baseline: Annotated[bool, typer.Option(help="With it, a lean recipe is made exact.")] = True,
    profile: Annotated[bool, typer.Option(help="Also print one update's time by kernel.")] = False,
    memory: Annotated[float | None, typer.Option(help="Use only this many GiB of the GPU.")] = None,
) -> None:
    use_huge_pages()  # As the command line does. The baseline gains as much.
    if memory:
        torch.cuda.set_per_process_memory_fraction(memory * GIB / torch.cuda.mem_get_info()[1])
    with scratch() as folder:
        parts = open_task(task, recipe, set_ or [], folder, trained=bool(init))
        if baseline and "posttrain" in stage:
            parts = type(parts)(exact(parts.recipe))
        model = parts.model_type.load(init, device=parts.device) if init else random_model(parts)
        for each in (Pretrain, Posttrain):
            if each.name in stage:
                with tf32(parts.recipe.precision != "fp32"):
                    result = measure(each(parts, model), updates, baseline, profile)
                report(parts.device, task=task, recipe=recipe, **result)


if __name__ == "__main__":
    typer.run(main)
