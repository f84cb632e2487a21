"""`priming world`: the common verbs, with `sample` and `evaluate` for rollouts."""

from pathlib import Path
from typing import Annotated

import typer

from priming.core.commands import (
    Json,
    ModelArgument,
    Processes,
    SamplesOut,
    Seed,
    Set,
    WeightsOption,
    task_app,
)

RECIPES = Path(__file__).parent / "recipes"
app = task_app("priming.world.task:WorldTask", RECIPES, "Action-conditioned world models.")
# Rollouts are scored against their own episodes, and never against stored statistics.
app.registered_commands = [
    command
    for command in app.registered_commands
    if (command.name or getattr(command.callback, "__name__", "")) not in ("evaluate", "stats")
]
Data = Annotated[Path | None, typer.Option(help="Episodes. By default, the run's own.")]
Guidance = Annotated[float | None, typer.Option(help="The guidance scale, for DriftWorld's checkpoints.")]


@app.command()
def sample(
    model: ModelArgument,
    data: Data = None,
    num: Annotated[int, typer.Option(min=1, help="Held-out episodes to roll out.")] = 4,
    chunk: Annotated[
        int | None,
        typer.Option(min=0, help="Frames between returns to the truth; 0 for none. By default, as evaluate."),
    ] = None,
    seed: Seed = 0,
    out: SamplesOut = None,
    weights: WeightsOption = None,
    guidance: Guidance = None,
    set_: Set = None,
) -> None:
    """Write truth above prediction: OUT/videos/, strips in OUT/images/, and a sheet in OUT/grid.png."""
    from priming.world.evaluate import open_model
    from priming.world.sampling import write_rollouts

    task, loaded = open_model(model, weights, guidance, data, set_ or [])
    write_rollouts(task, loaded.to(task.device), num, chunk, seed, out)


@app.command()
def evaluate(
    model: ModelArgument,
    data: Data = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Beside SSIM and PSNR: fd, lpips, fid or fvd. May be repeated.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(help="last_frame, shuffled_actions, stage1, flow or none. May be repeated."),
    ] = None,
    stage1: Annotated[
        Path | None, typer.Option(help="The baselines' stage 1 model. By default, the run's own.")
    ] = None,
    i3d: Annotated[
        Path | None, typer.Option(help="A TorchScript file to stand in for FVD's network.")
    ] = None,
    num: Annotated[int | None, typer.Option(min=1, help="Episodes. By default, all held-out ones.")] = None,
    seed: Seed = 0,
    weights: WeightsOption = None,
    guidance: Guidance = None,
    set_: Set = None,
    processes: Processes = None,
    json: Json = False,
) -> None:
    """Score rollouts of held-out episodes by the paper's protocol, beside baselines."""
    from priming.world.evaluate import Request, as_assignments, run

    assignments = as_assignments(metric, baseline, num) + (set_ or [])
    request = Request(model, data, stage1, i3d, seed, weights, guidance, assignments, json)
    raise typer.Exit(run(request, processes))
