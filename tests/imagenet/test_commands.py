import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import priming.imagenet
from support import assert_same_weights, contents, metrics_of, run_process, run_tiny, write_images


@pytest.mark.parametrize("arguments", [["--help"], ["imagenet", "train", "--help"], ["imagenet", "recipes"]])
def test_help_does_not_import_torch(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "priming.core", *arguments]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert result.stdout and "typer" in result.stderr and "torch" not in result.stderr


def test_mistakes_give_one_message(tmp_path, command, finished_run):
    Path("empty").mkdir()
    run, finished_run = (shutil.copytree(finished_run, tmp_path / name) for name in ("run", "whole"))
    for file in run.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:5000])
    before = contents(run)
    for arguments, message in [
        (["train", "--set", "posttrain.stesp=1"], "Did you mean posttrain.steps"),
        (["train", "--data", "empty"], "no images in"),
        (["train", "--recipe", "tiny", "--out", run], "is damaged"),
        (["train", "--recipe", "tiny", "--set", "device=cpu", "--processes", 5], "posttrain.groups = 4"),
        (["train", "--recipe", "tiny", "--out", run / "recipe.toml"], "is a file"),
        (["posttrain", "--recipe", "tiny"], "needs --init"),
        (["evaluate", finished_run, "--set", "weights=online"], "can --set only"),
        (["evaluate", finished_run, "--set", "evaluate.encoder.size=4"], "cannot run at size = 4"),
        (["posttrain", "--init", finished_run / "model", "--out", finished_run / "model"], "already has"),
        (["sample", run], "is damaged"),
        (["sample", "nowhere"], "no model at nowhere"),
        (["sample", finished_run, "--class", "sneakers"], "Did you mean sneaker"),
        (["sample", finished_run, "--class", 10], "from 0 to 9"),
        (["sample", finished_run, "--weights", "best"], '"ema" or "online"'),
        (["evaluate", run / "checkpoints/pretrain-00000020.safetensors"], "is damaged"),
    ]:
        output = command(*arguments, status=1)
        assert message in output.err and len(output.err.splitlines()) == 1 and not output.out
    assert contents(run) == before and not Path("runs").exists()


def test_a_mistake_in_a_real_process_has_no_traceback():
    result = run_process("imagenet", "train", "--recipe", "tiny", "--set", "sead=1")
    assert (result.returncode, result.stderr) == (1, "Error: There is no setting sead. Did you mean seed?\n")


@pytest.mark.parametrize("out", ["first", "second"], ids=["in-place", "elsewhere"])
def test_the_two_stages_apart_equal_train(command, finished_run, out):
    closing = command("pretrain", "--recipe", "tiny", "--set", "device=cpu", "--out", "first").err
    assert "priming imagenet posttrain --init first --out first" in closing
    assert {line["stage"] for line in metrics_of(Path("first"))} == {"pretrain"}
    for _ in range(2):
        assert f"priming imagenet sample {out}" in command("posttrain", "--init", "first", "--out", out).err
        assert_same_weights(Path(out), finished_run)


def test_a_runs_recipe_repeats_it(command, finished_run):
    command("train", "--recipe", finished_run / "recipe.toml", "--out", "again")
    assert_same_weights(Path("again"), finished_run)


def test_a_faulty_encoder_stops_the_run_before_stage_one(command):
    readouts = "posttrain.encoders.0.readouts=['mean_3']"
    assert "cannot tile" in command("train", "--recipe=tiny", "--out=run", "--set", readouts, status=1).err
    assert not contents(Path("run"))


def test_init_must_have_the_same_classes(tmp_path, command, finished_run):
    data = write_images(tmp_path / "data", {"a": 2})
    assert "classes" in command("posttrain", "--init", finished_run, "--data", data, status=1).err


def test_sample_writes_what_python_returns(command, finished_run):
    arguments = ["sample", finished_run, "--class", "Ankle_Boot", "--class", 1, "--num", 5, "--out", "s"]
    command(*arguments, "--seed", 3)
    files = sorted(Path("s/images").iterdir())
    assert [file.name for file in files[:2]] == ["000000-ankle-boot.png", "000001-trouser.png"]
    model = priming.imagenet.load(finished_run, device="cuda" if torch.cuda.is_available() else "cpu")
    expected = model.sample([9, "trouser"], num=5, seed=3).permute(0, 2, 3, 1).cpu().numpy() * 255
    assert np.abs(np.stack([Image.open(file) for file in files]) - expected).max() <= 0.501
    assert Path("s/grid.png").exists()
    command(*arguments, "--seed", 3)
    assert "other samples" in command(*arguments, "--seed", 4, status=1).err


def test_load(finished_run):
    ema, online = priming.imagenet.load(finished_run), priming.imagenet.load(finished_run / "model", "online")
    stored = priming.imagenet.load(finished_run / "checkpoints/posttrain-00000010.safetensors")
    assert (ema.weights, online.weights) == ("ema", "online")
    assert torch.equal(ema.sample(), stored.sample()) and not torch.equal(ema.sample(), online.sample())
    torch.testing.assert_close(ema.sample("bag", num=70)[:3], ema.sample(8, num=3))
    assert not torch.equal(ema.sample("bag"), ema.sample("bag", seed=1))
    assert ema.generator(torch.randn(2, 3, 16, 16), torch.tensor([0, 9])).shape == (2, 3, 16, 16)


def test_class_names_stay_text(tmp_path, command):
    names = ["10", "2", "[bold]:cat: $(x) \x1b[2J", "猫"]
    run = run_tiny(
        tmp_path / "run", "posttrain.steps=0", data=write_images(tmp_path / "d", dict.fromkeys(names, 1))
    )
    assert priming.imagenet.load(run).labels(["2", 2, "0"]).tolist() == [1, 2, 0]
    command("sample", run, "--num", 8)
    assert sorted(file.stem[7:] for file in Path("samples/001/images").glob("00000[0-3]*")) == [
        *("10", "2", "bold-cat-x-2J", "猫")
    ]
    assert r"[bold]:cat: $(x) \x1b[2J" in command("sample", run, "--class", "zebra", status=1).err


def test_evaluate_says_what_it_scored(command, finished_run):
    result = json.loads(command("evaluate", finished_run, "--num", 100, "--json").out)
    assert result["metrics"].keys() == {"fd", "precision", "recall"} and result["metrics"]["fd"] > 0
    assert (result["num_samples"], result["weights"]) == (100, "ema") and "bias" in result["note"]
    assert result["encoder"]["name"] == "test_convnext2 (random weights)"
    assert result["reference"]["num_samples"] == 2000 and result["reference"]["split"] == "held-out"


def test_evaluate_on_the_users_data(tmp_path, command, finished_run):
    data = write_images(tmp_path / "data", {"a": 6, "b": 2})
    run = run_tiny(tmp_path / "run", "posttrain.steps=1", data=data)
    assert f"8 of {data} (the training data)" in command("evaluate", run, "--num", 8).out
    (data / "a/0.png").unlink()
    assert "may overlap the training data" in command("evaluate", run, "--num", 8).out
    alone = shutil.copytree(run / "model", tmp_path / "alone")
    assert "Give --data" in command("evaluate", alone, status=1).err
    assert "Fréchet" in command("evaluate", alone, "--data", data, "--num", 8).out
    assert "not trained on (a, b)" in command("evaluate", finished_run, "--data", data, status=1).err


def test_results_inside_the_data_folder_never_become_data(tmp_path, command):
    write_images(tmp_path, {"": 4})
    for steps in (1, 2):
        assert (
            "with 4 samples"
            in command(
                "train", "--recipe=tiny", "--data=.", "--out=runs/a", f"--set=posttrain.steps={steps}"
            ).err
        )
        command("sample", "runs/a", "--num", 2)


def test_recipes(command):
    assert {"demo", "small", "tiny"} <= {line.split()[0] for line in command("recipes").out.splitlines()}
    assert "[posttrain.optimiser]" in command("recipes", "small").out
