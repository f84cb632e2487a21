"""A conformance test for tasks, to call from a task package's own tests."""

import io
import json
import math
import shutil
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import torch

from priming.core.snapshot import Snapshot

SHORT = "--recipe=tiny --set=device=cpu --set=pretrain.steps=4 --set=posttrain.steps=3 --set=keep_every=1"


def check_task(name: str, folder: Path) -> None:
    """Put the installed task `name` through every common command with its `tiny` recipe, in `folder`.

    Raises `AssertionError` unless it resumes exactly, gives the same gradients in micro-batches, agrees with
    its plan, and samples the same after `export`.
    """
    app = entry_points(group="priming.tasks")[name].load()

    def run(*arguments: object) -> str:
        with redirect_stdout(io.StringIO()) as output:
            status = app([str(each) for each in arguments], standalone_mode=False)
        assert not status, f"{arguments} ended with status {status}"
        return output.getvalue()

    def train(out: str, *options: str) -> tuple[Snapshot, list[float]]:
        run("train", *SHORT.split(), *options, "--out", folder / out)
        lines = (folder / out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        return Snapshot.load(folder / out, name), [json.loads(line)["grad_norm"] for line in lines]

    recipes = {line.split()[0] for line in run("recipes").splitlines()}
    assert recipes >= {"tiny", "demo", "small"}, "a task needs the recipes tiny, demo and small"
    for recipe in recipes:
        run("recipes", recipe)
    run("prepare", *SHORT.split())
    whole, norms = train("whole")
    assert min(norms) > 0, "an update had no gradient"
    assert (folder / "whole/samples/real.png").is_file(), "preview wrote no picture"

    shutil.copytree(folder / "whole", folder / "resumed", ignore=shutil.ignore_patterns("posttrain-*[23].*"))
    torch.testing.assert_close(train("resumed")[0].weights, whole.weights, rtol=0, atol=0)
    cut = train("cut", "--set=pretrain.micro_batch=3", "--set=posttrain.micro_batch=3")[1]
    torch.testing.assert_close(cut, norms, rtol=0.02, atol=0)

    run("pretrain", *SHORT.split(), "--out", folder / "apart")
    run("posttrain", *SHORT.split(), "--init", folder / "apart", "--out", folder / "apart")
    torch.testing.assert_close(Snapshot.load(folder / "apart", name).weights, whole.weights, rtol=0, atol=0)

    plan = json.loads(run("plan", *SHORT.split(), "--json"))
    stored = sum(x.numel() for x in whole.weights["online"].values())
    assert 0 < plan["parameters"] <= stored and plan["total_flops"] > 0, "the plan does not fit the model"
    assert math.isfinite(json.loads(run("evaluate", folder / "whole", "--num=8", "--json"))["metrics"]["fd"])

    run("export", folder / "whole", "--num=8", "--out", folder / "exported")
    for model in ("whole", "exported"):
        run("sample", folder / model, "--num=2", "--out", folder / f"{model}-samples")
    first, second = ((folder / f"{model}-samples/grid.png").read_bytes() for model in ("whole", "exported"))
    assert first == second, "the exported model draws other samples"
