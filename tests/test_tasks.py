"""What every task gets from core, and what other packages can add."""

import json
import pkgutil
import shutil
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from priming.core import actions
from priming.core.recipe_files import override, without_paths
from priming.core.testing import check_task
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageTask
from support import ROOT, metrics_of, run_tiny, write_images

ONE_UPDATE = ("--recipe=tiny", "--set=pretrain.steps=2", "--set=posttrain.steps=1", "--out=run")


@pytest.mark.parametrize("name", ["imagenet", "t2i", "world", "motion"])
def test_conformance_and_torch_export(name, tmp_path, priming):
    check_task(name, tmp_path)
    priming(name, "export", "whole", "--out=traced", "--no-score", "--program")
    load = "priming_motion.task:MotionModel.load" if name == "motion" else f"priming.{name}:load"
    model, program = pkgutil.resolve_name(load)("traced"), torch.export.load("traced/generator.pt2").module()
    for rows in (1, 5):
        blank = (torch.zeros(rows, *model.shape), model.blank_condition(rows))
        inputs = tree_map(lambda x: torch.randn_like(x) if x.is_floating_point() else x, blank)
        torch.testing.assert_close(program(*inputs), model.generator(*inputs))
    with zipfile.ZipFile("traced/generator.pt2") as archive:
        assert not any(str(ROOT).encode() in archive.read(member) for member in archive.namelist())


def test_an_export_names_no_folder_and_writes_over_nothing(tmp_path, command):
    data = write_images(tmp_path / "private", {"a": 5, "b": 5})
    command("train", *ONE_UPDATE, "--data", data, "--set=description=``` <script>")
    command("export", "run", "--out=shared", "--num=8")
    scores = json.loads(command("evaluate", "run", "--num=8", "--json").out)["metrics"]
    card = Path("shared/README.md").read_text(encoding="utf-8")
    assert f"{scores['fd']:.4g}" in card and "\n````toml\n" in card
    assert not any(b"private" in file.read_bytes() for file in Path("shared").iterdir())
    assert "not an empty folder" in command("export", "run", "--out=shared", status=1).err
    data.rename("moved")
    assert "--no-score" in command("export", "run", "--out=other", status=1).err
    assert not Path("other").exists()


def test_the_example_learns_both_ways_round(priming):
    priming("motion", "train", "--out=run", "--set=pretrain.steps=150", "--set=posttrain.steps=150")
    priming("motion", "sample", "run", "--num=300", "--out=drawn")
    paths = np.load("drawn/samples.npy") @ [1, 1j]
    swerve = (paths[:, 8] / paths[:, -1] * abs(paths[:, -1])).imag
    assert (
        abs(abs(paths[:, -1]).mean() - 2) < 0.1 and min((swerve > 0.3).mean(), (swerve < -0.3).mean()) > 0.25
    )


def test_plugins_train_and_their_models_open_without_them(priming, monkeypatch):
    parts = [
        "--set=pretrain.corruption={kind='plugin', name='gaps', options={share=0.5}}",
        "--set=posttrain.objective={kind='plugin', name='gaussian'}",
    ]
    priming("motion", "train", *ONE_UPDATE, *parts)
    assert -1 < metrics_of(Path("run"))[-1]["attraction"] < 0
    wrong = "--set=posttrain.objective={kind='plugin', name='gaps'}"
    assert "not a PairObjective" in priming("motion", "train", *ONE_UPDATE, "--out=b", wrong, status=1).err
    module = "--set=posttrain.objective={kind='plugin', name='os:getcwd'}"
    assert "No installed package" in priming("motion", "train", *ONE_UPDATE, "--out=c", module, status=1).err
    monkeypatch.setattr("priming.core.plugins.entry_points", None)
    priming("motion", "sample", "run/model")
    assert np.load("samples/001/samples.npy").shape == (100, 16, 2)


def test_dashboards_get_the_runs_figures(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock(__spec__="a stand-in"))
    run = run_tiny(
        tmp_path / "run", "trackers=['tensorboard', 'wandb']", "pretrain.steps=3", "posttrain.steps=1"
    )
    losses = [line["loss"] for line in metrics_of(run)[:3]]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("pretrain/loss")
    assert [event.value for event in events] == pytest.approx(losses)
    logged = wandb.init().log.call_args_list
    assert [call.args[0]["pretrain/loss"] for call in logged[:3]] == pytest.approx(losses)
    shutil.copytree(run / "model", "theirs")
    request = actions.Request("posttrain", None, None, None, [], Path("theirs"))
    assert not actions.plan_run(ImageTask, RECIPES, request)[0].recipe.trackers


def test_a_missing_dashboard_stops_the_run_at_once(command, monkeypatch):
    monkeypatch.setattr("priming.core.train.dashboards.find_spec", lambda name: None)
    assert "pip install wandb" in command("train", *ONE_UPDATE, "--set=trackers=['wandb']", status=1).err


def test_a_plugins_options_reach_it_as_typed_and_are_shared_without_folders():
    table = override({}, ["a.options={init='zeros', mask='/home/me/m.npy'}", "a.options.cache=all"])
    assert table["a"]["options"] == {"init": "zeros", "mask": "/home/me/m.npy", "cache": "all"}
    assert without_paths(table)["a"]["options"] == {"init": "zeros", "mask": "m.npy", "cache": "all"}


def test_the_example_takes_your_own_data_and_samples_without_it(priming):
    np.savez("mine.npz", actions=np.random.default_rng(0).normal(size=(50, 4, 3)), goals=np.arange(50) % 5)
    priming("motion", "train", *ONE_UPDATE, "--data=mine.npz")
    priming("motion", "export", "run", "--out=shared", "--num=8")
    priming("motion", "sample", "shared", "--num=7", "--out=drawn")
    assert np.load("drawn/samples.npy").shape == (7, 4, 3)
    Path("mine.csv").write_text("1,2")
    assert "must be an .npz" in priming("motion", "train", "--data=mine.csv", status=1).err
