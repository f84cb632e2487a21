"""Time one decoded RT-1 frame at batch 1 through `step`, on random weights and with no download.

python tools/benchmark_frame.py
"""

import statistics
from functools import partial
from typing import Annotated

import torch
import typer
from untrained import open_task, random_model, report, scratch, seconds

from priming.core.precision import full_precision
from priming.world.model import WorldModel

WAYS = {"eager_fp32": {"precision": "fp32", "graph": False}, "default": {}, "compiled": {"compile": True}}


def measure(model: WorldModel, way: str, steps: int) -> tuple[dict[str, float], torch.Tensor]:
    """Milliseconds a step, each waited for, and the first frame."""
    size, random = model.codec.resolution, torch.Generator().manual_seed(0)
    simulator, first = model.simulator(**WAYS[way]), []
    simulator.reset(torch.rand(1, model.history, 3, size, size, generator=random))
    step = partial(simulator.step, torch.rand(1, model.convention.width, generator=random))
    figures = {"first_step_ms": 1000 * seconds(lambda: first.append(step()))}
    for name, decode in {"ms_per_frame": True, "network_ms": False}.items():
        figures[name] = 1000 * statistics.median(seconds(partial(step, decode)) for _ in range(steps))
    return figures, first[0]


def main(
    recipe: str = "rt1",
    set_: Annotated[list[str] | None, typer.Option("--set")] = None,
    steps: Annotated[int | None, typer.Option(help="By default, 100 on a GPU and 3 on a CPU.")] = None,
    way: Annotated[list[str], typer.Option(help="default or compiled. May be repeated.")] = ["default"],  # noqa: B006
) -> None:
    with scratch() as folder:
        task = open_task("world", recipe, ["data.packaged=false", *(set_ or [])], folder)
        task.dataset = task.outline()
        model, steps = random_model(task).eval(), steps or (100 if task.device.type == "cuda" else 3)
        with full_precision(task.device):
            plain, exact = measure(model, "eager_fp32", steps)
        report(task.device, recipe=recipe, way="eager_fp32", **plain)
        for name in way:
            figures, frame = measure(model, name, steps)
            figures["ratio"] = plain["ms_per_frame"] / figures["ms_per_frame"]
            report(task.device, recipe=recipe, way=name, **figures, error=(frame - exact).abs().mean().item())


if __name__ == "__main__":
    typer.run(main)
