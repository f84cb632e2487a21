"""Studies of the recipe `demo-exact`, through the command line. Each prints a Markdown table.

    python tools/study.py priming               # both stages, against stage 2 alone in the same time
    python tools/study.py noise [--data PATH]   # the noise level of stage 1

Runs are kept under --out, and a study that is stopped goes on where it was.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False, help=__doc__)
Sets = Annotated[list[str] | None, typer.Option("--set", help="Change a setting in every run.")]


def measure(out: Path, settings: list[str], data: Path | None = None) -> dict[str, Any]:
    """Train and score one run. `seconds` is the whole training command, start-up included."""
    result = out.with_name(f"{out.name}.json")
    if not result.exists():
        priming = [sys.executable, "-m", "priming.core", "imagenet"]
        options = [f"--set={setting}" for setting in settings] + ([f"--data={data}"] if data else [])
        start = time.perf_counter()
        subprocess.run([*priming, "train", "--recipe=demo-exact", f"--out={out}", *options], check=True)
        seconds = time.perf_counter() - start
        scores = json.loads(subprocess.check_output([*priming, "evaluate", str(out), "--json"]))
        result.write_text(json.dumps({"seconds": seconds, **scores["metrics"]}))
    return json.loads(result.read_text())


def table(heading: str, rows: dict[str, dict[str, Any]]) -> None:
    print(f"| {heading} | Seconds | Fréchet distance | Precision | Recall |\n|---|---|---|---|---|")
    for name, r in rows.items():
        print(f"| {name} | {r['seconds']:.0f} | {r['fd']:.1f} | {r['precision']:.2f} | {r['recall']:.2f} |")


@app.command()
def priming(
    out: Path = Path("runs/study-priming"),
    rule: Annotated[list[str], typer.Option(help="OPTIMISER:LR for stage 2 alone.")] = [  # noqa: B006
        *("adamw:0.002", "adamw:0.005", "adamw:0.012", "muon:0.005", "muon:0.01", "muon:0.02"),
    ],
    updates: Annotated[
        int | None, typer.Option(help="For stage 2 alone. By default, as many as fit.")
    ] = None,
    set_: Sets = None,
) -> None:
    """The demo, against stage 2 alone with as many updates as fit in the demo's time."""
    rows = {"Both stages": measure(out / "primed", set_ or [])}
    log = [json.loads(line) for line in (out / "primed/metrics.jsonl").read_text().splitlines()]
    second = [line["seconds"] for line in log if line["stage"] == "posttrain"]
    steps = updates or round(len(second) * sum(line["seconds"] for line in log) / sum(second))
    for name, lr in (each.split(":") for each in rule):
        alone = [
            "pretrain.steps=0",
            f"posttrain.steps={steps}",
            f"posttrain.optimiser={{name='{name}',lr={lr}}}",
        ]
        label = f"Stage 2 alone, {steps:,} updates, {name} at {lr}"
        rows[label] = measure(out / f"{name}-{lr}", [*(set_ or []), *alone])
    table("Run", rows)


@app.command()
def noise(
    out: Path = Path("runs/study-noise"),
    data: Path | None = None,
    level: list[float] = [0.33, 0.5, 0.67, 0.8],  # noqa: B006
    set_: Sets = None,
) -> None:
    """The same run at several noise levels."""
    settings = {str(s): [*(set_ or []), f"pretrain.corruption.level={s}"] for s in level}
    table("Level", {s: measure(out / s, each, data) for s, each in settings.items()})


if __name__ == "__main__":
    app()
