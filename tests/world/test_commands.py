"""Runs and verbs, from the command line."""

import json
import re
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from world.kit import SHORT, make_task, train, write_pairs

import priming.world
from priming.core.features.encoders import EncoderSettings
from priming.core.recipe import Recipe
from priming.core.recipe_files import read_recipe, recipe_names, validate
from priming.core.snapshot import Snapshot
from priming.world.cli import RECIPES
from priming.world.data import Windows
from priming.world.recipe import WorldRecipe
from priming.world.rollout import Rollouts
from support import ROOT, contents, shared

PAGE = ROOT / "docs" / "world.md"


def weights(run):
    return Snapshot.load(run, "world").weights


def test_help_needs_no_torch():
    code = "import sys, priming.world.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_stages_apart_equal_one_run_and_need_no_download(world_run, world, hub):
    tiny = ["--recipe", "tiny", "--set", "device=cpu"]
    assert "Ready: 200 samples" in world("prepare", *tiny).err
    world("pretrain", *tiny, "--out", "run", "--set", "pretrain.steps=4")
    world("pretrain", *tiny, "--out", "run")
    world("posttrain", "--init", "run", "--out", "run", "--set", "device=cpu")
    torch.testing.assert_close(weights("run"), weights(world_run), rtol=0, atol=0)


def test_a_run_on_each_device_scores_itself_as_it_goes(vae, device, tmp_path):
    settings = (f"model.vae.name={vae}", "model.token_width=8", "data.episodes=4", "data.frames=28", *SHORT)
    run = train(tmp_path / "run", *settings, f"device={device.type}", "precision=auto", "evaluate.every=1")
    result = json.loads((run / "scores.jsonl").read_text())
    assert result["num_samples"] == 20 and result["metrics"]["fd"] > 0
    assert result["reference"]["split"] == "held-out"


def test_normalisation_is_the_training_datas_and_stays_with_the_weights(tmp_path):
    first = write_pairs(tmp_path / "first" / "train", [6, 6]).parent
    write_pairs(first / "val", [30], first=50)
    run = train(tmp_path / "run", *SHORT, data=first)
    expected = torch.tensor([[2, 0.5], [2**0.5, 0.5]])
    torch.testing.assert_close(priming.world.load(run).generator.action_statistics, expected)
    further = train(tmp_path / "further", *SHORT, data=write_pairs(tmp_path / "second", [9, 9], 7), init=run)
    torch.testing.assert_close(priming.world.load(further).generator.action_statistics, expected)


def test_a_model_refuses_actions_of_another_convention(world, tmp_path):
    run = train(tmp_path / "run", *SHORT, data=shared("data/robot/bridge_lerobot_v21"))
    assert "psnr" in world("evaluate", run, "--data", shared("data/robot/bridge_lerobot_v30")).out
    other = shared("data/robot/bridge_irasim")
    for verb in ("evaluate", "sample"):
        assert "another convention" in world(verb, run, "--data", other, status=1).err
    assert "its actions is" in world("posttrain", "--init", run, "--data", other, status=1).err
    theirs = shared("golden/world/bridge_tiny.pth")
    assert "not in the convention bridge" in world("evaluate", theirs, "--data", other, status=1).err
    assert "Give --data" in world("sample", theirs, status=1).err


def test_sample_writes_truth_above_prediction(world_run, world, tmp_path):
    world("sample", world_run, "--num", 1, "--out", "out")
    with av.open(str(*(tmp_path / "out" / "videos").iterdir())) as container:
        video = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    halves = torch.from_numpy(video[:, 8::16, 8::16]).unflatten(1, (2, 16)).permute(1, 0, 4, 2, 3) / 255
    windows = make_task().open_dataset(held_out=True)
    rollouts = Rollouts(priming.world.load(world_run), windows, 0, 8)
    predicted = torch.cat(rollouts.predict(rollouts.model.generator, list(rollouts.chunks([0])))) / 2 + 0.5
    assert (halves[0] - windows.frames(0, 0, 14) / 255).abs().mean() < 0.01
    assert (halves[1, 4:] - predicted.clamp(0, 1)).abs().mean() < 0.01 < (halves[1] - halves[0]).abs().mean()
    assert Image.open(*(tmp_path / "out" / "images").iterdir()).size == Image.open("out/grid.png").size

    before = contents(tmp_path / "out")
    assert "already holds" in world("sample", world_run, "--seed", 1, "--out", "out", status=1).err
    assert contents(tmp_path / "out") == before


def test_a_long_episode_is_sampled_a_few_frames_at_a_time(world, tmp_path, monkeypatch):
    run = train(tmp_path / "run", *SHORT, data=write_pairs(tmp_path / "data" / "train", [6, 6]).parent)
    file = write_pairs(tmp_path / "data" / "val", [120]) / "000.mp4"
    for suffix in (".mp4", ".npz"):
        file.with_suffix(suffix).rename(file.with_name(f"抓取 #1{suffix}"))
    counts, frames = [], Windows.frames
    monkeypatch.setattr(
        Windows, "frames", lambda self, e, a, b: counts.append(b - a) or frames(self, e, a, b)
    )
    world("sample", run, "--chunk", 0, "--out", "out")
    with av.open("out/videos/000000-val-抓取-1.mp4") as container:
        assert container.streams.video[0].frames == 120
    assert counts == [4, 4, *[1] * 116]


def test_the_plan_of_rt1_is_under_half_of_the_papers_cost(world, hub):
    plan = json.loads(world("plan", "--recipe", "rt1", "--json").out)
    assert plan["parameters"] == 160_134_384 and plan["total_flops"] <= 6.18e18
    first, second = plan["pretrain"], plan["posttrain"]
    assert (first["steps"], second["steps"], second["replay"]) == (84_608, 4000, False)
    assert first["networks"]["encoder"]["flops"] == pytest.approx(3_786_400 * 272.9e9, rel=0.005)
    assert first["flops_per_update"] == pytest.approx(64 * 3 * 22.38e9, rel=0.01)
    each = {name: network["flops_per_update"] for name, network in second["networks"].items()}
    upsampling = 18 * (512**2 * (64**2 + 128**2) + 256**2 * 256**2)  # Folding leaves 4/9 of this.
    assert each["decoder"] == pytest.approx((1056 + 512) * (622.3e9 - upsampling * 5 / 9), rel=0.005)
    assert each["vit_base_patch16_dinov3.lvd1689m"] == pytest.approx((1056 + 512) * 35.4e9, rel=0.03)


def test_lean_rt1_plans_under_half_of_the_papers_stage_two(world, hub):
    plan = json.loads(world("plan", "--recipe=rt1-lean", "--set=pretrain.steps=0", "--json").out)["posttrain"]
    assert plan["steps"] * plan["flops_per_update"] < (4.56e18 + 4000 * 350e12) / 2


def test_the_plan_of_bridge(world, hub):
    plan = json.loads(world("plan", "--recipe", "bridge", "--set", "posttrain.steps=0", "--json").out)
    assert plan["parameters"] == 175_183_536
    assert plan["pretrain"]["flops_per_update"] == pytest.approx(64 * 3 * 23.12e9, rel=0.01)


@torch.no_grad()
def test_the_dinov3_branches_are_normed_patch_tokens_of_three_blocks():
    table = read_recipe("rt1", RECIPES)["posttrain"]["encoders"][0]
    small = {"pretrained": False, "architecture": {"embed_dim": 32, "num_heads": 2}}
    encoder, outputs = EncoderSettings(**table | small).build(), []
    network, images = encoder.network.model, 1.2 * torch.rand(1, 3, 256, 256)
    for block in network.blocks:
        block.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    branches = encoder(images)
    assert len(outputs) == 9
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    outputs.clear()
    network.forward_features((images.clamp(0, 1) - mean) / std)
    torch.testing.assert_close([*branches.values()], [network.norm(outputs[i])[:, 5:] for i in (2, 5, 8)])


def test_recipes(world):
    assert recipe_names(RECIPES) == ["bridge", "demo", "rt1", "rt1-lean", "small", "tiny"]
    for name in recipe_names(RECIPES):
        assert "[posttrain]" in world("recipes", name).out
    assert "one real next frame" in world("plan", "--set", "posttrain.real=2", status=1).err


def test_the_manuals_code_runs(world_run, tmp_path):
    shutil.copytree(world_run, "runs/world-demo")
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), scope := {})
    assert scope["frame"].shape == (16, 3, 16, 16)
    for text in re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (tmp_path / "mine.toml").write_text(text)
        assert validate(read_recipe("mine.toml", RECIPES), WorldRecipe).model.vae


def test_every_setting_of_the_task_is_listed():
    def names(recipe):
        return {
            name for table in recipe.model_json_schema()["$defs"].values() for name in table["properties"]
        }

    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", PAGE.read_text()))))
    assert names(WorldRecipe) - names(Recipe) <= listed
