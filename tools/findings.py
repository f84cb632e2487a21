"""Repeat the paper's findings at the demo's scale. Prints Markdown tables, and draws OUT/findings.png.

    python tools/findings.py [--jobs 8]

Each run is `demo-exact` with one change. Runs are kept under --out, and a study that is stopped goes on.
"""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from study import Sets, measure

DEMO, LEVEL = "The demo", 0.75
LEVELS = (0.5, LEVEL, 0.9, 1)
REFERENCE = "held-out.npz"
POOLED = "posttrain.encoders=[{name='resnet18.a1_in1k',size=56,layers=[1,2,3],readouts=['mean'],clamp=true}]"
RUNS = {
    DEMO: [],
    "No stage 1": ["pretrain.steps=0"],
    "Masking": ["pretrain.corruption={kind='masking',patch=8}"],
    **{f"Noise {level}": [f"pretrain.corruption.level={level}"] for level in LEVELS if level != LEVEL},
}
OBJECTIVES = {
    "Energy MMD": ["posttrain.objective.kind=energy"],
    "Laplacian MMD": ["posttrain.objective.kind=laplacian"],
    "Fréchet loss": ["posttrain.objective={kind='frechet',decay=0.99,warmup=5000}", POOLED],
    "Transport, on its features": [POOLED],
}
SHARES = (16, 4)
"""Stage 1 is also cut to one part in each of these."""


def trial(
    out: Path, name: str, seed: int, settings: list[str], probes: int, demo: Future | None
) -> dict[str, Any]:
    """With `demo`, the run starts from that one's stage 1."""
    folder = out / f"{''.join(filter(str.isalnum, name))}-{seed}"
    if demo:
        start = max(demo.result()["folder"].glob("checkpoints/pretrain-*"))
        settings = [*settings, "pretrain.steps=0", f"init={start}"]
    result = measure(folder, [f"seed={seed}", f"evaluate.stats={out / REFERENCE}", *settings])
    if name == DEMO or name.startswith("Stage 1"):
        found = out / f"{folder.name}-alignment/alignment.json"
        if not found.exists():
            priming(
                "align", folder, f"--out={found.parent}", f"--probes={probes}", "--classes=4", "--num=256"
            )
        result["alignment"] = json.loads(found.read_text())[-1]["alignment"]
    return result | {"folder": folder}


def priming(*arguments: object) -> None:
    command = [sys.executable, "-m", "priming.core", "imagenet", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def print_tables(results: dict[str, list[dict[str, Any]]], lengths: dict[int, list[dict[str, Any]]]) -> None:
    print("| Run | Fréchet distance, by seed | Mean | Precision | Recall |\n|---|---|---|---|---|")
    for name, runs in results.items():
        fd, precision, recall = (fmean(run[key] for run in runs) for key in ("fd", "precision", "recall"))
        each = ", ".join(f"{run['fd']:.1f}" for run in runs)
        print(f"| {name} | {each} | {fd:.1f} | {precision:.2f} | {recall:.2f} |")
    print(f"\n| Updates of stage 1 | {' | '.join(map(str, lengths))} |\n|{'---|' * (1 + len(lengths))}")
    for branch in results[DEMO][0]["alignment"]:
        cells = (", ".join(f"{run['alignment'][branch]:.3g}" for run in runs) for runs in lengths.values())
        print(f"| `{branch}` | {' | '.join(cells)} |")


def plot(
    results: dict[str, list[dict[str, Any]]], lengths: dict[int, list[dict[str, Any]]], path: Path
) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    (choices, noise), (length, alignment) = figure.subplots(2, 2)

    def curve(axes: Any, points: dict[Any, list[float]], label: str | None = None) -> None:
        (line,) = axes.plot(list(points), [fmean(values) for values in points.values()], label=label)
        for x, values in points.items():
            axes.plot([x] * len(values), values, ".", color=line.get_color())

    distances = {name: [run["fd"] for run in runs] for name, runs in results.items()}
    named = {name: x for name, x in distances.items() if not name.startswith(("Noise", "Stage 1"))}
    choices.barh(list(named), [fmean(values) for values in named.values()], color="lightsteelblue")
    for name, values in named.items():
        choices.plot(values, [name] * len(values), "k.")
    choices.set(xlabel="Fréchet distance", title="One change to the demo (dots are seeds)")
    choices.invert_yaxis()
    curve(noise, {level: distances.get(f"Noise {level}", distances[DEMO]) for level in LEVELS})
    noise.set(xlabel="noise level of stage 1", ylabel="Fréchet distance", ylim=0)
    curve(length, {steps: [run["fd"] for run in runs] for steps, runs in lengths.items()})
    length.set(xlabel="updates of stage 1", ylabel="Fréchet distance", xscale="log", ylim=0)
    for branch in results[DEMO][0]["alignment"]:
        points = {steps: [run["alignment"][branch] for run in runs] for steps, runs in lengths.items()}
        curve(alignment, points, branch.removeprefix("resnet18.a1_in1k/"))
    alignment.set(xlabel="updates of stage 1", ylabel="alignment", xscale="log", yscale="log")
    for axes in (length, alignment):
        axes.set_xticks(list(lengths), map(str, lengths))
        axes.set_xticks([], minor=True)
    alignment.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=90)


def main(
    out: Path = Path("runs/findings"),
    seeds: int = 2,
    jobs: Annotated[int, typer.Option(help="Runs at a time. One GPU can take many.")] = 1,
    probes: Annotated[int, typer.Option(help="As for align.")] = 64,
    pretrain: Annotated[int, typer.Option(min=16, help="Updates of stage 1.")] = 1300,
    set_: Sets = None,
) -> None:
    short = {pretrain // share: f"Stage 1 of {pretrain // share} updates" for share in SHARES}
    runs = RUNS | OBJECTIVES | {name: [f"pretrain.steps={steps}"] for steps, name in short.items()}
    runs = {name: [f"pretrain.steps={pretrain}", *(set_ or []), *change] for name, change in runs.items()}
    if not (out / REFERENCE).exists():
        priming(
            "stats",
            "--recipe=demo",
            "--held-out",
            f"--out={out / REFERENCE}",
            *(f"--set={x}" for x in set_ or ()),
        )
    started: dict[str, list[Future]] = {}
    with ThreadPoolExecutor(jobs) as pool:
        for name in sorted(runs, key=OBJECTIVES.__contains__):
            demos = started[DEMO] if name in OBJECTIVES else [None] * seeds
            started[name] = [
                pool.submit(trial, out, name, s, runs[name], probes, demos[s]) for s in range(seeds)
            ]
    results = {name: [run.result() for run in started[name]] for name in runs}
    lengths = {steps: results[name] for steps, name in (short | {pretrain: DEMO}).items()}
    print_tables(results, lengths)
    plot(results, lengths, out / "findings.png")


if __name__ == "__main__":
    typer.run(main)
