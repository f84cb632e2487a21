"""Time start-up, sampling, scoring and preparing data, at one size and at ten times it.

    python tools/benchmark_verbs.py [--task imagenet] [--recipe demo] [--scale 1]

Each job is a process of its own, as a user would start it, and prints a row of a Markdown table. The model is
the recipe's after one update of each stage. The data is noise, in the files that users have. A process
inherits this one's peak memory, about 0.5 GiB, as the least that it can report.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from untrained import GIB, RSS_UNIT, TASKS, scratch

SIZES = {
    "imagenet": {"sample": 1000, "evaluate": 300, "prepare": 1000},
    "t2i": {"sample": 500, "evaluate": 300, "prepare": 1000},
    "world": {"sample": 5, "evaluate": 5, "prepare": 20},
}
"""In images, or in episodes of 20 frames."""
SAMPLE = {
    "imagenet": "model.sample(num=n)",
    "t2i": "model.sample('a red bag', num=n)",
    "world": "model.sample(torch.rand(n, 4, 3, 64, 64), torch.zeros(n, 3 + 16, 2))",
}
IN_PYTHON = """
import time, timeit
start = time.perf_counter()
import torch, priming.{task}
imported = time.perf_counter()
model, n = priming.{task}.load("run", device="cuda" if torch.cuda.is_available() else "cpu"), {n}
loaded = time.perf_counter()
calls = timeit.repeat(lambda: {call}.cpu(), number=1, repeat=20 if n == 1 else 1)
print(f"import {{imported - start:.1f}} s, load {{loaded - imported:.2f}} s,", end=" ")
print(f"call {{1000 * min(calls):,.1f}} ms")
"""


def run(folder: Path, *arguments: object) -> tuple[float, float, str]:
    """Seconds, peak GiB and the output of a Python process."""
    start = time.perf_counter()
    with (folder / "log").open("w+") as log:
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss * RSS_UNIT / GIB, output.strip()


def write_data(task: str, folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for index in range(count):
        file = folder / f"{index % 10 if task == 'imagenet' else ''}" / f"{index:06d}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8))
        picture = coarse.resize((320, 240), Image.Resampling.BILINEAR)
        if task == "world":
            write_video(file.with_suffix(".mp4"), [np.roll(picture, 3 * t, 1) for t in range(20)])
            np.savez(file.with_suffix(".npz"), rng.normal(size=(20, 2)))
        else:
            picture.save(file)
        if task == "t2i":
            file.with_suffix(".txt").write_text(f"picture number {index}")
    return folder


def write_video(path: Path, frames: list[np.ndarray]) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"preset": "veryfast"}, width=320, height=240)
        for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
            container.mux(stream.encode(frame))


def benchmark(task: str, recipe: str, scale: float, folder: Path) -> None:
    priming = partial(run, folder, "-m", "priming.core", task)

    def row(job: str, count: object, figures: tuple[float, float, str], note: str = "") -> None:
        print(f"| {task} | {job} | {count} | {figures[0]:.1f} | {figures[1]:.2f} | {note} |", flush=True)

    def scaled(
        job: str, verb: str, work: Callable[[int], tuple[float, float, str]], one: bool = False
    ) -> None:
        count = max(4, round(scale * SIZES[task][verb]))
        results = {n: work(n) for n in [1] * one + [count, 10 * count]}
        for n, figures in results.items():
            ratio = [f"{figures[0] / results[count][0]:.1f}x the time"] * (n > count)
            row(job, f"{n:,}", figures, "; ".join(ratio + [figures[2]] * ("Python" in job)))

    def in_python(n: int) -> tuple[float, float, str]:
        return run(folder, "-c", IN_PYTHON.format(task=task, n=n, call=SAMPLE[task]))

    def prepare(n: int) -> tuple[float, float, str]:
        return priming("prepare", "--recipe", recipe, "--data", write_data(task, folder / f"data-{n}", n))

    row("`--help`", "", priming("--help"))
    short = ("--set=pretrain.steps=1", "--set=posttrain.steps=1")
    row("`train`, one update a stage", "", priming("train", "--recipe", recipe, "--out=run", *short))
    scaled("`sample`", "sample", lambda n: priming("sample", "run", "--num", n), one=True)
    scaled("`model.sample` in Python", "sample", in_python, one=True)
    alone = ["--baseline=none"] * (task == "world")
    scaled("`evaluate`", "evaluate", lambda n: priming("evaluate", "run", "--num", n, *alone))
    scaled("`prepare`", "prepare", prepare)


def main(
    task: Annotated[list[str] | None, typer.Option(help="May be repeated. By default, all.")] = None,
    recipe: str = "demo",
    scale: Annotated[float, typer.Option(help="Multiplies every size.")] = 1,
) -> None:
    print("| Task | Job | Size | Seconds | Peak GiB | |\n|---|---|---|---|---|---|")
    for name in task or TASKS:
        with scratch() as folder:
            benchmark(name, recipe, scale, folder)


if __name__ == "__main__":
    typer.run(main)
