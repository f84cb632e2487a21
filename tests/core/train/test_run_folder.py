import json
import shutil

import pytest
import torch

import priming.imagenet
from priming.core import storage
from priming.core.errors import UserError
from priming.core.train.pretrain import Pretrain
from priming.core.train.run_folder import RunFolder
from support import assert_same_weights, contents, metrics_of, run_tiny, write_images


@pytest.fixture
def run(tmp_path, finished_run):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_what_a_run_leaves(run):
    names = {path.relative_to(run).as_posix() for path in contents(run)}
    assert names == {
        *("recipe.toml", "metrics.jsonl", "progress.png", "samples/real.png"),
        *("samples/pretrain-00000020-ema.png", "samples/posttrain-00000010-ema.png"),
        *("checkpoints/pretrain-00000020.safetensors", "checkpoints/posttrain-00000010.safetensors"),
        *("model/config.json", "model/model.safetensors", "model/online.safetensors"),
    }
    lines = metrics_of(run)
    assert [line["step"] for line in lines] == [*range(1, 21), *range(1, 11)]
    assert lines[19]["mse"] < 0.7 * lines[0]["mse"] and lines[-1]["marginal_error"] < 1e-6


@pytest.mark.parametrize(
    ("assignment", "reason"),
    [
        ("seed=1", "seed is 0 there and 1 here"),
        ("model.width=64", "model.width is 32 there"),
        ("posttrain.optimiser.lr=0.5", "posttrain.optimiser.lr"),
        ("posttrain.steps=5", "it is at update 10"),
        ("pretrain.steps=30", "second stage began"),
    ],
)
def test_a_different_run_is_refused(run, assignment, reason):
    before = contents(run)
    with pytest.raises(UserError, match=f"different run: .*{reason}"):
        run_tiny(run, assignment)
    assert contents(run) == before


def test_data_may_move_but_not_change(tmp_path):
    run = run_tiny(
        tmp_path / "run", "posttrain.steps=0", data=write_images(tmp_path / "old", {"a": 3, "b": 3})
    )
    moved = (tmp_path / "old").rename(tmp_path / "new")
    run_tiny(run, "posttrain.steps=1", data=moved)
    assert str(tmp_path) not in (run / "model/config.json").read_text()
    shutil.copy(moved / "a/0.png", moved / "a/1.png")
    with pytest.raises(UserError, match="its data differs"):
        run_tiny(run, data=moved)


def test_stage_two_is_free_to_change_until_it_begins(tmp_path, finished_run):
    run_tiny(tmp_path / "run", "posttrain.steps=0", "posttrain.groups=1")
    assert_same_weights(run_tiny(tmp_path / "run"), finished_run)


@pytest.mark.parametrize("name", ["recipe.toml", "model/weights.bin", "metrics.jsonl"])
def test_someone_elses_files_are_not_overwritten(tmp_path, name):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(UserError, match="already has"):
        run_tiny(tmp_path / "out")
    assert contents(tmp_path / "out") == {file: b"mine"}


def test_kept_checkpoints_outlive_the_setting(tmp_path):
    run_tiny(tmp_path / "run", "pretrain.steps=7", "posttrain.steps=0", "keep_every=3")
    run = run_tiny(tmp_path / "run", "pretrain.steps=40", "posttrain.steps=0")
    assert [step for _, step in RunFolder(run).checkpoints()] == [3, 6, 30, 40]


def test_two_jobs_cannot_share_a_folder(run):
    with RunFolder(run).locked(), pytest.raises(UserError, match="Another job"):
        run_tiny(run)


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one-bit": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "header": lambda data: data.replace(b"seed", b"sees", 1),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_an_older_one(run, finished_run, capsys, damage):
    newest = run / "checkpoints/posttrain-00000010.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"stage": "postt')
    assert_same_weights(run_tiny(run), finished_run)
    message = capsys.readouterr().err
    assert f"{newest} is damaged" in message and "Resuming from" in message and "pretrain-00000020" in message
    assert len(metrics_of(run)) == 30


def test_a_save_that_fails_leaves_the_run_as_it_was(run, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = contents(run / "checkpoints") | contents(run / "model")
    monkeypatch.setattr(storage, "save_file", disk_full)
    with pytest.raises(OSError, match="No space"):
        run_tiny(run, "posttrain.steps=11")
    assert contents(run / "checkpoints") | contents(run / "model") == before


def test_a_non_finite_gradient_stops_the_run_before_it_is_applied(tmp_path, monkeypatch):
    accumulate = Pretrain.accumulate

    def poisoned(self, fetched, step):
        figures = accumulate(self, fetched, step)
        self.model.generator.final.weight.grad *= torch.nan if step == 12 else 1
        return figures

    monkeypatch.setattr(Pretrain, "accumulate", poisoned)
    with pytest.raises(UserError, match="not finite at pretrain update 13"):
        run_tiny(tmp_path / "run")
    assert priming.imagenet.load(tmp_path / "run").config["step"] == 10


def test_a_later_format_is_refused(run):
    config = json.loads((run / "model/config.json").read_text())
    (run / "model/config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        priming.imagenet.load(run)
