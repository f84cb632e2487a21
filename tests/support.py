"""What tests share: reference files, small runs and comparisons."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from priming.core import actions
from priming.core.snapshot import Snapshot
from priming.core.train import loop
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageTask

ROOT = Path(__file__).parents[1]
PRIMING = [sys.executable, "-m", "priming.core"]


def shared(name):
    """A file of the reference material beside the checkout. Only CI must have it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        if os.environ.get("PRIMING_REQUIRE_SHARED"):
            pytest.fail(f"{path} is missing")
        pytest.skip(f"{name} is not beside the checkout")
    return path


def golden(name):
    path = shared(f"golden/{name}.safetensors")
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["config"])


def relative_error(got, want):
    return ((got.detach().cpu().double() - want.cpu().double()).norm() / want.cpu().double().norm()).item()


def tiny_task(*assignments, data=None, verb="train", init=None, out=None):
    request = actions.Request(verb, "tiny", data, out, ["device=cpu", *assignments], init)
    return actions.plan_run(ImageTask, RECIPES, request)[0]


def run_tiny(out, *assignments, **options):
    loop.train(tiny_task(*assignments, out=out, **options), out)
    return out


def tiny_command(out, *assignments):
    sets = [f"--set={assignment}" for assignment in ("device=cpu", *assignments)]
    return ["imagenet", "train", "--recipe", "tiny", "--out", str(out), *sets]


def run_process(*arguments):
    return subprocess.run([*PRIMING, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def weights_of(run):
    weights = Snapshot.load(run, "imagenet").weights
    return {f"{which}.{name}": x for which, tensors in weights.items() for name, x in tensors.items()}


def assert_same_weights(run, expected, tolerance=0.0):
    torch.testing.assert_close(weights_of(run), weights_of(expected), rtol=0, atol=tolerance)


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def write_images(root, counts, size=(20, 24)):
    """Class folders of noisy images. The class "" is the root itself."""
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(root / name / f"{i}.png")
    return root
