"""However a run is cut up, over processes, micro-batches or time, it ends in the same weights."""

import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import priming.imagenet
from priming.core.losses import OptimalTransport
from priming.core.train import posttrain
from priming.core.train.posttrain import Posttrain
from priming.core.train.real_features import RealFeatures
from support import PRIMING, assert_same_weights, metrics_of, run_process, run_tiny, tiny_command, tiny_task

ROUNDING = 2e-4
"""Sums in another order round differently, and Adam and Muon magnify that. An update moves 1e-3 to 1e-2."""
POOLED = ['posttrain.encoders.0.readouts=["mean", "std"]', 'posttrain.encoders.1.readouts=["mean"]']
VARIANTS = {
    "ot": [],
    "pair-rms": [
        *(
            "posttrain.scale=pair-rms",
            "posttrain.objective.epsilon=0.05",
            "posttrain.encoders.1.per_position=true",
        ),
        *("pretrain.corruption.kind=logit-normal", "pretrain.pair_noise=true", "data.flip=true"),
    ],
    "lean": ["posttrain={reference=0, hold=3, scale='pair-rms'}"],
    "frechet": [
        *("posttrain.objective={kind='frechet', warmup=128, decay=0.9}", *POOLED),
        *("pretrain.corruption.kind=masking", "pretrain.adaptive=true"),
    ],
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    settings = ["pretrain.steps=8", "posttrain.steps=4", "checkpoint_every=2", *VARIANTS[request.param]]
    return settings, run_tiny(tmp_path_factory.mktemp("whole") / "run", *settings)


def assert_same_run(run, expected, tolerance):
    assert_same_weights(run, expected, tolerance)
    # Adam and Muon ignore a gradient's size, so the weights alone would not show a wrong factor.
    for got, want in zip(metrics_of(run), metrics_of(expected), strict=True):
        assert (got["stage"], got["step"]) == (want["stage"], want["step"])
        for key in ("loss", "grad_norm"):
            assert got[key] == pytest.approx(want[key], rel=5e-3)


@pytest.mark.parametrize("size", [3, 16], ids=["replayed", "two-groups-at-a-time"])
def test_micro_batches(tmp_path, variant, size):
    settings, whole = variant
    run = run_tiny(tmp_path / "run", *settings, "pretrain.micro_batch=5", f"posttrain.micro_batch={size}")
    assert_same_run(run, whole, ROUNDING)


def test_two_processes(tmp_path, finished_run):
    result = run_process(*tiny_command(tmp_path / "run"), "--processes", 2)
    assert result.returncode == 0 and result.stderr.count("Done.") == 1, result.stderr
    assert_same_run(tmp_path / "run", finished_run, ROUNDING)


def test_three_processes_with_uneven_shares_under_the_users_torchrun(tmp_path, variant):
    settings, whole = variant
    command = tiny_command(tmp_path / "run", *settings, "pretrain.micro_batch=5", "posttrain.micro_batch=8")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=3", "-m", "priming.core", *command], check=True, timeout=300)
    assert_same_run(tmp_path / "run", whole, ROUNDING)


def test_resuming_from_each_checkpoint(tmp_path, variant):
    settings, whole = variant
    full = run_tiny(tmp_path / "full", *settings, "keep_every=2")
    checkpoints = sorted((full / "checkpoints").iterdir())
    assert len(checkpoints) == 6
    for name in ("pretrain-00000004", "pretrain-00000008", "posttrain-00000002"):
        run = shutil.copytree(full, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        shutil.copy(full / "checkpoints" / f"{name}.safetensors", run / "checkpoints")
        assert_same_run(run_tiny(run, *settings), whole, 0)


def test_raising_steps_extends_a_finished_run(tmp_path, finished_run):
    run_tiny(tmp_path / "run", "pretrain.steps=7", "posttrain.steps=0")
    run_tiny(tmp_path / "run", "posttrain.steps=3")
    assert_same_run(run_tiny(tmp_path / "run", "data.workers=0"), finished_run, 0)


def stop_after(lines, run, command, number):
    process = subprocess.Popen([*PRIMING, *command], stderr=subprocess.PIPE, text=True)
    log, deadline = run / "metrics.jsonl", time.monotonic() + 120
    while not (log.exists() and log.read_text().count("\n") >= lines):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    process.send_signal(number)
    return process.communicate(timeout=120)[1], process.returncode


def test_killed_and_resumed(tmp_path):
    settings = ["pretrain.steps=100", "posttrain.steps=60", "checkpoint_every=25"]
    run, command = tmp_path / "run", tiny_command(tmp_path / "run", *settings)
    for lines, number in [(5, signal.SIGINT), (55, signal.SIGKILL), (105, signal.SIGTERM)]:
        message, status = stop_after(lines, run, command, number)
        if number != signal.SIGKILL:
            last = metrics_of(run)[-1]
            assert status == 128 + number and "same command resumes" in message and "Traceback" not in message
            assert (run / "checkpoints" / f"{last['stage']}-{last['step']:08d}.safetensors").exists()
    assert_same_run(run_tiny(run, *settings), run_tiny(tmp_path / "whole", *settings), 0)


def test_stopped_on_two_processes_and_resumed_on_one(tmp_path, finished_run):
    command = [*tiny_command(tmp_path / "run"), "--processes=2"]
    message, status = stop_after(2, tmp_path / "run", command, signal.SIGTERM)
    assert status == 143 and "same command resumes" in message and "Traceback" not in message
    assert_same_run(run_tiny(tmp_path / "run"), finished_run, ROUNDING)


def test_cached_real_features(tmp_path, monkeypatch):
    settings, filled = ["posttrain.real=400", "posttrain.steps=7"], []
    fill = RealFeatures.fill
    monkeypatch.setattr(RealFeatures, "fill", lambda self: filled.append(fill(self)))
    cached = run_tiny(tmp_path / "cached", *settings)
    monkeypatch.setattr(posttrain, "CACHE_SHARE", 0)
    assert_same_run(run_tiny(tmp_path / "plain", *settings), cached, ROUNDING)
    assert len(filled) == 1


def test_micro_batches_fit_themselves_to_the_memory(tmp_path, monkeypatch, finished_run):
    sizes, forward = set(), Posttrain._forward
    monkeypatch.setattr(Posttrain, "_forward", lambda s, n, x, c: sizes.add(len(x)) or forward(s, n, x, c))
    monkeypatch.setattr("priming.core.train.stage.free_memory", lambda device: 1_300_000)
    assert_same_run(run_tiny(tmp_path / "run"), finished_run, ROUNDING)
    assert max(sizes) < 8


def test_running_out_of_memory_halves_the_micro_batch(tmp_path, monkeypatch, variant):
    settings, whole = variant
    descend = Posttrain._descend

    def greedy(self, *arguments, **options):
        matched = descend(self, *arguments, **options)
        if self.micro_batch > 8:
            raise torch.OutOfMemoryError
        return matched

    monkeypatch.setattr(Posttrain, "_descend", greedy)
    assert_same_run(run_tiny(tmp_path / "run", *settings), whole, ROUNDING)


@pytest.mark.parametrize("scale", ["calibrated", "pair-rms"])
def test_held_groups_are_encoded_once_unless_they_do_not_fit(tmp_path, monkeypatch, capsys, scale):
    settings = ["pretrain.steps=2", f"posttrain={{steps=6, hold=3, scale='{scale}'}}"]
    sizes, encode = [], Posttrain._encode_real
    monkeypatch.setattr(Posttrain, "_encode_real", lambda self, x: sizes.append(len(x)) or encode(self, x))
    held, first = run_tiny(tmp_path / "held", *settings), sum(sizes)
    monkeypatch.setattr(posttrain, "HOLD_SHARE", 0)
    assert_same_run(run_tiny(tmp_path / "again", *settings), held, 0)
    stage = tiny_task().recipe.posttrain
    assert sum(sizes) - 2 * first == 4 * stage.groups * stage.real
    assert capsys.readouterr().err.count("do not fit in memory") == 1


def test_without_references_the_scales_are_the_last_updates(finished_run):
    task = tiny_task("posttrain={reference=0, scale='pair-rms', encoders=[{name='pixels'}], micro_batch=8}")
    stage = Posttrain(task, model := priming.imagenet.load(finished_run))
    stage.start(None)
    squared_scales = []
    for step in range(3):
        groups, count = stage.fetch(step), stage.active
        noise = model.noise(stage.draws(step), "active", count)
        active = model.generator(noise.flatten(0, 1), groups.condition.repeat_interleave(count)).detach()
        active, real = active.view(len(noise), count, -1), groups.data.flatten(2) / 127.5 - 1
        among, to_real = (torch.cdist(active / 2, x / 2) ** 2 for x in (active, real))
        squared_scales.append((to_real.mean() + among.mean() * count / (count - 1)) / 2)
        want = OptimalTransport()(
            *(
                x if x is None else x / 2 / squared_scales[max(0, step - 1)].sqrt()
                for x in (active, None, real)
            )
        )
        assert stage.accumulate(groups, step)["loss"].item() == pytest.approx(want.loss.item(), rel=1e-3)
