"""Run the `gpu` tests and the paper-size benchmarks, offline and on random weights, in under eight minutes.

    python tools/check_gpu.py [--compile]

Each part has a share of the time, and is stopped when that and what earlier parts have left is spent. The
exit status is 1 if any part failed or was stopped. With --compile there is no limit, since compiling takes
minutes for each recipe.
"""

import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import typer

UPDATE = "tools/benchmark_update.py --updates 2 --set compile={compile}"
PARTS = {
    "-m pytest -q -m gpu --numprocesses=4": 150,
    f"{UPDATE} --recipe b-160 --set pretrain.batch=128 --set posttrain.groups=2": 110,
    f"{UPDATE} --task t2i --recipe b-lognormal --set pretrain.batch=32 --set posttrain.groups=2"
    " --set data.text_cache=0": 90,
    f"{UPDATE} --task world --recipe rt1 --set pretrain.batch=8 --set posttrain.groups=2"
    " --set data={{actions='normalised',episodes=8,frames=80}}": 75,
    "tools/benchmark_frame.py --way default {compiled}": 40,
}
"""Python's arguments, and seconds."""


def run(arguments: list[str], limit: float | None) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    process = psutil.Popen([sys.executable, *arguments], cwd=Path(__file__).parents[1], env=environment)
    try:
        return "failed" if process.wait(limit) else "passed"
    except psutil.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return "stopped"


def main(compile: bool = False) -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")
    deadline, outcomes = time.monotonic(), []
    for part, share in PARTS.items():
        line = part.format(compile=str(compile).lower(), compiled="--way compiled" * compile)
        start, deadline = time.monotonic(), deadline + share
        outcomes.append(run(line.split(), None if compile else deadline - start))
        print(
            f"{outcomes[-1]} after {time.monotonic() - start:.0f} s: python {shlex.join(line.split())}",
            flush=True,
        )
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    typer.run(main)
