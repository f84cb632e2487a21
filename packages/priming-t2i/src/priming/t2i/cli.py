"""`priming t2i`: the common verbs, `sample`, and the two benchmarks."""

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
from priming.core.settings import CLIP

RECIPES = Path(__file__).parent / "recipes"
app = task_app("priming.t2i.task:TextTask", RECIPES, "Text to image.")
Steps = Annotated[int | None, typer.Option(min=1, help="1 to 4. By default 1, or 100 for a flow model.")]
Guidance = Annotated[float | None, typer.Option(help="For MiniT2I's flow models alone.")]
Subject = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model, or a folder of images in the benchmark's layout.")
]
Score = Annotated[bool, typer.Option(help="With --no-score, only write the images.")]
DETECTOR = "facebook/mask2former-swin-small-coco-instance"


@app.command()
def sample(
    model: ModelArgument,
    prompt: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file: one to a line, .csv or .jsonl.")] = None,
    num: Annotated[
        int | None,
        typer.Option(min=1, help="Images in all. They take the prompts in turn; by default 4 each."),
    ] = None,
    steps: Steps = None,
    guidance: Guidance = None,
    seed: Seed = 0,
    out: SamplesOut = None,
    weights: WeightsOption = None,
) -> None:
    """Draw images into OUT/images/, with a captioned sheet of the first ones in OUT/grid.png."""
    from priming.core.distributed import pick_device
    from priming.t2i import load
    from priming.t2i.sampling import example_prompts, write_samples
    from priming.t2i.tables import read_prompts

    given = (prompt or []) + (read_prompts(prompts) if prompts else [])
    loaded = load(model, weights, pick_device())
    sampler = loaded.sampler(steps, guidance)
    write_samples(loaded, given or example_prompts(model, loaded), num, sampler, seed, out)


@app.command()
def evaluate(
    model: ModelArgument,
    data: Annotated[Path | None, typer.Option(help="Real pairs. By default, the run's own.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="fd, fid or clip. May be repeated.")] = None,
    reference: Annotated[str | None, typer.Option(help="data, an .npz file, or a folder of them.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Score as this recipe does.")] = None,
    num: Annotated[int | None, typer.Option(min=4, help="Samples to score.")] = None,
    steps: Steps = None,
    seed: Seed = 0,
    seeds: Annotated[int | None, typer.Option(min=1, help="Average over this many seeds.")] = None,
    weights: WeightsOption = None,
    set_: Set = None,
    processes: Processes = None,
    json: Json = False,
) -> None:
    """Score a model on held-out captions: Fréchet distance, precision and recall, and CLIP score."""
    from priming.core.evaluation import actions
    from priming.t2i.task import TextTask

    assignments = actions.as_assignments(metric, seeds, reference) + [f"evaluate.steps={steps}"] * bool(steps)
    request = actions.Request(model, recipe, data, num, seed, weights, assignments + (set_ or []), json)
    raise typer.Exit(actions.evaluate(TextTask, RECIPES, request, processes))


@app.command()
def geneval(
    model: Subject,
    prompts: Annotated[
        Path | None, typer.Option(help="GenEval's evaluation_metadata.jsonl. By default it is downloaded.")
    ] = None,
    out: SamplesOut = None,
    score: Score = True,
    detector: Annotated[str, typer.Option(help="A Mask2Former of transformers, for COCO.")] = DETECTOR,
    clip: Annotated[str, typer.Option(help="The open_clip model that names colours.")] = CLIP,
    steps: Steps = None,
    guidance: Guidance = None,
    seed: Seed = 0,
    weights: WeightsOption = None,
    json: Json = False,
) -> None:
    """Write four images for each GenEval prompt, in its layout, and score them."""
    from priming.t2i.benchmarks import geneval, running

    drawing = running.Drawing(model, weights, steps, guidance, seed, out)
    running.show(geneval.run(drawing, prompts, score, detector, clip), json)


@app.command()
def dpg(
    model: Subject,
    questions: Annotated[
        Path | None, typer.Option(help="DPG-Bench's dpg_bench.csv. By default it is downloaded.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A table of item_id and prompt. By default, those of the questions.")
    ] = None,
    out: SamplesOut = None,
    score: Score = True,
    answerer: Annotated[
        str, typer.Option(help="mplug, mplug:FOLDER, or a BLIP model of transformers as a stand-in.")
    ] = "mplug",
    skip_first_row: Annotated[bool, typer.Option(help="The official scorer skips one question.")] = True,
    steps: Steps = None,
    guidance: Guidance = None,
    seed: Seed = 0,
    weights: WeightsOption = None,
    json: Json = False,
) -> None:
    """Write a 2 x 2 grid for each DPG-Bench prompt, in its layout, and score them."""
    from priming.t2i.benchmarks import dpg, running

    drawing = running.Drawing(model, weights, steps, guidance, seed, out)
    running.show(dpg.run(drawing, questions, prompts, score, answerer, skip_first_row), json)
