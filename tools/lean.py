"""Compare lean stage 2 with the paper's algorithm, at equal FLOPs and at twice them. Prints a table.

    python tools/lean.py
    python tools/lean.py --data cifar10 --out runs/lean-cifar10 --set pretrain.corruption.level=0.6

All start from one stage 1 for each seed. `cached` pays for encoding the data once. `held` is counted with no
cache, as at the paper's size. To save time all runs share one, which changes no result.
A study that is stopped goes on where it was.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

import typer
from baseline import plain_update, uncached
from study import Sets

from priming.core import actions
from priming.core.cli import use_huge_pages
from priming.core.storage import write_text
from priming.core.train import loop
from priming.core.train.flops import flop_counter
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.real_features import RealFeatures
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageTask

COMMON = ["pretrain.steps=600", "posttrain={active=12, real=24, optimiser.warmup=10}", "evaluate.num=1000"]
"""The paper too has twice as many real samples as active ones."""
MUON = "optimiser={name='muon', lr=0.006, momentum=0.8}"
PAPER = "posttrain={reference=12, hold=1, optimiser={name='adamw', lr=0.002}}"
WAYS = {
    "exact": PAPER,
    "exact-half": PAPER,
    "cached": f"posttrain={{reference=0, hold=1, real=48, {MUON}}}",
    "held": f"posttrain={{reference=0, hold=4, {MUON}}}",
}
"""The rates and the momentum were tuned on seed 0."""


def count(task: ImageTask, way: str) -> tuple[float, float]:
    """The FLOPs of setting stage 2 up, and of its mean update."""
    stage = Posttrain(task, model := task.model_type(loop.describe(task)).to(task.device))
    stage.caches, settings = way == "cached", stage.settings
    with flop_counter() as once:
        stage.start(None)
    with flop_counter() as updates:
        for step in range(settings.hold):
            if way.startswith("exact"):
                plain_update(stage, uncached(task), step)
            else:
                stage.accumulate(stage.fetch(step), step)
            Optimiser(model.generator, settings.optimiser, stage.bf16).step(0)
    return once.get_total_flops(), updates.get_total_flops() / settings.hold


def main(
    out: Path = Path("runs/lean"),
    data: Path | None = None,
    updates: Annotated[int, typer.Option(min=50, help="Of the paper's algorithm.")] = 240,
    seed: list[int] = [1, 2, 3],  # noqa: B006
    set_: Sets = None,
) -> None:
    def task(*settings: str) -> ImageTask:
        return actions.read_task(ImageTask, RECIPES, "demo", data, [*COMMON, *(set_ or []), *settings])

    def fill(real: RealFeatures, first=RealFeatures.fill) -> None:
        if not cache:
            first(real)
            cache.update(real.cache)
        real.cache = cache

    def trial(name: str, steps: int, seed: int) -> dict[str, Any]:
        start, run = out / f"stage1-{seed}", out / f"{name}-{seed}"
        own = (f"seed={seed}", f"init={start}", "pretrain.steps=0", f"posttrain.steps={steps}")
        if not (result := run.with_suffix(".json")).exists():
            loop.train(task(f"seed={seed}"), start, "pretrain")
            with patch.object(Posttrain, "caches", True):
                loop.train(task(WAYS[name], *own), run)
            model = ImageTask.model_type.load(run, device=scorer.task.device)
            result.write_text(json.dumps(scorer.score_model(model, [0])["metrics"]))
        return json.loads(result.read_text())

    use_huge_pages()
    options, record = json.dumps([str(data), updates, set_]), out / "options.json"
    if record.exists() and record.read_text() != options:
        raise typer.BadParameter(f"{out} holds a study with other options. Use another --out.")
    write_text(record, options)
    cache, scorer = {}, task().scorer(None)
    with patch.object(RealFeatures, "fill", fill):
        costs = {name: count(task(settings), name) for name, settings in WAYS.items()}
        half = (costs["exact"][0] + updates * costs["exact"][1]) / 2
        lengths = {name: int((half - once) / each) for name, (once, each) in costs.items()} | {
            "exact": updates
        }
        results = {name: [trial(name, steps, each) for each in seed] for name, steps in lengths.items()}
    print("| Stage 2 | Updates | TFLOPs | Fréchet distance, by seed | Mean | Precision | Recall |")
    print("|---" * 7 + "|")
    for name, runs in results.items():
        steps, each = lengths[name], ", ".join(f"{run['fd']:.1f}" for run in runs)
        fd, precision, recall = (fmean(run[key] for run in runs) for key in ("fd", "precision", "recall"))
        cost = (costs[name][0] + steps * costs[name][1]) / 1e12
        print(f"| {name} | {steps} | {cost:.2f} | {each} | {fd:.1f} | {precision:.3f} | {recall:.3f} |")


if __name__ == "__main__":
    typer.run(main)
