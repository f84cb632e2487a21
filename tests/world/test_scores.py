"""Metrics against other implementations, and the protocol against sums done by hand."""

import json
import re
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from safetensors.torch import load_file
from torchmetrics.functional.image.lpips import _NoTrainLpips
from world.kit import SHORT, make_task, train, write_pairs

import priming.world
from priming.core.pictures import to_bytes
from priming.world import scoring
from priming.world.judges import Judges
from priming.world.metrics import psnr, ssim
from priming.world.rollout import Rollouts, flow, last_frame
from support import run_process, shared


class Video(torch.nn.Module):
    """Called as I3D is. Its features are the first and the last frame's brightness."""

    def forward(self, x: torch.Tensor, rescale: bool, resize: bool, return_features: bool):
        assert x.dtype == torch.uint8 and x.shape[1:3] == (3, 16) and rescale and resize and return_features
        return x.float().mean((1, 3, 4))[:, ::15]


def frechet(a, b, ddof):
    first, second = (np.cov(x, rowvar=False, ddof=ddof) for x in (a, b))
    overlap = np.sqrt(scipy.linalg.eigvals(first @ second).real.clip(0)).sum()
    return np.square(a.mean(0) - b.mean(0)).sum() + first.trace() + second.trace() - 2 * overlap


def untimed(result):
    rows = {"model": result["metrics"], **result["baselines"]}
    return {f"{key} {name}": x for key, row in rows.items() for name, x in row.items() if "ms_" not in name}


def test_ssim_and_psnr(device):
    stored = load_file(shared("golden/world/frame_metrics.safetensors"))
    pair = [to_bytes(stored[key].to(device) / 2 + 0.5) for key in ("predicted", "target")]
    torch.testing.assert_close(ssim(*pair).cpu(), stored["ssim"].double(), rtol=0, atol=1e-5)
    torch.testing.assert_close(psnr(*pair).cpu(), stored["psnr"].double(), rtol=0, atol=1e-4)
    assert psnr(pair[0], pair[0]).isfinite().all()


@torch.no_grad()
def test_lpips_is_torchmetrics_and_other_weights_do_not_bear_its_name(tmp_path):
    oracle = _NoTrainLpips(net="alex", pnet_rand=True).eval()
    trunk = {re.sub(r"slice\d", "features", name): x for name, x in oracle.net.state_dict().items()}
    torch.save(trunk, tmp_path / "alexnet.pth")
    lpips = [
        'evaluate.metrics=["lpips"]',
        "evaluate.lpips.name=lpips-alex",
        "evaluate.lpips.pretrained=alexnet.pth",
    ]
    predicted, target = torch.randn(2, 3, 3, 48, 48)
    scores = Judges(make_task("model.resolution=48", *lpips), None).compare(
        predicted / 2 + 0.5, target / 2 + 0.5
    )
    assert set(scores) == {"ssim", "psnr", "stand_in_perceptual"}
    torch.testing.assert_close(
        scores["stand_in_perceptual"], oracle(predicted.clamp(-1, 1), target).flatten()
    )


@torch.no_grad()
def test_inception_gets_pytorch_fids_input(monkeypatch):
    from priming.core.features.networks.base import Normalise

    seen, forward = [], Normalise.forward
    monkeypatch.setattr(Normalise, "forward", lambda self, x: seen.append(forward(self, x)) or seen[-1])
    judges = Judges(make_task('evaluate.metrics=["fid"]', "evaluate.inception.pretrained=false"), None)
    images = torch.randint(256, (1, 3, 16, 16)) / 255
    assert judges.frames["stand_in_fd"](images).shape == (1, 2048)
    expected = (
        2 * torch.nn.functional.interpolate(images, (299, 299), mode="bilinear", align_corners=False) - 1
    )
    torch.testing.assert_close(seen[-1], expected)


def test_the_flow_sampler():
    noise, clean, inputs = torch.randn(3), torch.randn(3), []
    result = flow(lambda x, _: inputs.append(x) or clean, 32)(noise, None)
    levels = torch.linspace(1, 0, 33)[:32, None]
    torch.testing.assert_close(torch.stack(inputs), (1 - levels) * clean + levels * noise)
    torch.testing.assert_close(result, inputs[-1] - (inputs[-1] - clean) / 32 / 0.05)


def test_the_protocol_by_hand(world_run, tmp_path, monkeypatch):
    """Frame t is a grey of 8 t, so the error of repeating a frame is known."""
    lengths = [7, 21, 30, 20]
    write_pairs(tmp_path / "data" / "train", [5], first=9)
    task = make_task(data=write_pairs(tmp_path / "data" / "val", lengths).parent)
    torch.jit.script(Video()).save(tmp_path / "video.pt")
    windows, judges = task.open_dataset(held_out=True), Judges(task, tmp_path / "video.pt")
    judges.frames = {"fd": lambda x: 255 * x.clamp(0, 1).mean((2, 3))[:, :2].double()}

    def darker(noise, condition):
        return condition[0][:, -1] - (1 + condition[1][:, -1, 1, None, None, None]) / 127.5

    monkeypatch.setattr(scoring, "CHUNKS", 3)
    monkeypatch.setattr("priming.world.judges.HELD", 4)
    rollouts = Rollouts(priming.world.load(world_run), windows, 0, 8)
    found = scoring.score(rollouts, {"last": last_frame, "darker": darker}, judges)

    greys = [windows.frames(e, 0, n)[:, 0, 0, 0].double().numpy() for e, n in enumerate(lengths)]
    real = [grey[4:] for grey in greys]
    for name, fade in {"last": 0, "darker": 1}.items():
        guess = [
            np.array([g[3 + k // 8 * 8] - fade * (1 + e) * (k % 8 + 1) for k in range(len(g) - 4)]).clip(0)
            for e, g in enumerate(greys)
        ]
        decibels = [np.mean(20 * np.log10(255 / np.abs(a - b))) for a, b in zip(guess, real, strict=True)]
        assert found[name]["psnr"] == pytest.approx(np.mean(decibels))
        frames = (np.concatenate(side)[:, None].repeat(2, 1) for side in (guess, real))
        assert found[name]["fd"] == pytest.approx(frechet(*frames, ddof=1), rel=1e-4)
        clips = (np.array([x[[0, 15]] for x in side[1:]]) for side in (guess, real))
        assert found[name]["stand_in_video_fd"] == pytest.approx(frechet(*clips, ddof=0), rel=1e-4)


def test_evaluate_gives_baselines_from_stage_1(world_run, world, tmp_path):
    every = [
        "--baseline",
        "last_frame,shuffled_actions,stage1,flow",
        "--set",
        "evaluate.flow_steps=1",
        "--json",
    ]
    result = json.loads(world("evaluate", world_run, *every).out)
    assert (result["num_samples"], result["num_episodes"], result["reference"]["split"]) == (
        20,
        2,
        "held-out",
    )
    assert result["metrics"]["ms_per_frame"] > result["metrics"]["network_ms_per_frame"] > 0
    scores, first = untimed(result), world_run / "checkpoints" / "pretrain-00000010.safetensors"
    alone = json.loads(world("evaluate", first, "--baseline", "none", "--json").out)["metrics"]
    assert scores["stage1 fd"] == alone["fd"] == pytest.approx(scores["flow fd"], rel=1e-3)
    assert (
        len({scores[f"{name} psnr"] for name in ("model", "stage1", "last_frame", "shuffled_actions")}) == 4
    )

    text = world("evaluate", shutil.copytree(world_run / "model", tmp_path / "shared"), "--num", 1).out
    assert "no stage 1 model for flow" in text and "last_frame" in text and "random weights" in text
    assert "no metric 'fdr'" in world("evaluate", world_run, "--metric", "fdr", status=1).err
    trained_in = ["--set", "evaluate.encoder.name=test_convnext"]
    assert "another encoder" in world("evaluate", world_run, *trained_in, status=1).err


def test_two_processes_give_the_scores_of_one(world_run, world):
    arguments = ["evaluate", world_run, "--baseline=shuffled_actions", "--json", "--set=device=cpu"]
    both = run_process("world", *arguments, "--processes", 2)
    assert both.returncode == 0, both.stderr
    assert untimed(json.loads(both.stdout)) == pytest.approx(
        untimed(json.loads(world(*arguments).out)), rel=1e-3
    )


def test_other_episodes_are_scored_whole_and_not_called_held_out(world, tmp_path):
    run = train(tmp_path / "run", *SHORT, data=write_pairs(tmp_path / "data", [6, 7, 8]))
    assert re.search(r"1 episodes of .* \(held out\)", world("evaluate", run, "--baseline", "none").out)
    for file in write_pairs(tmp_path / "other", [7, 7]).glob("*.npz"):
        np.savez(file, 100 * np.load(file)["arr_0"])
    output = world("evaluate", run, "--baseline", "none", "--data", "other")
    assert re.search(r"2 episodes of .* \(may overlap the training data\)", output.out)
    assert "Are the units the same?" in output.err
