import os
import shutil

import numpy as np
import pytest
import torch

import priming.imagenet
from priming.core.errors import UserError
from priming.imagenet.data import FASHION, open_fashion, open_images
from support import run_tiny, write_images


def read(root, held_out=False):
    return open_images(root, 16, held_out, None)


def sizes(dataset):
    return dict(zip(dataset.classes, np.bincount(dataset.groups).tolist(), strict=True))


def test_packaged_images():
    training, held_out = open_fashion(32, False), open_fashion(32, True)
    assert set(sizes(training).values()) == {500} and set(sizes(held_out).values()) == {200}
    assert not {x.tobytes() for x in training.pixels} & {x.tobytes() for x in held_out.pixels}
    assert sum(file.stat().st_size for file in FASHION.iterdir()) < 3_000_000
    # Labels line up across the two sheets: the nearest class mean is usually the right one.
    means = torch.stack([training.load(members).data.float().mean(0) for members in training.members])
    images, labels = held_out.load(np.arange(len(held_out)))
    assert (torch.cdist(images.float().flatten(1), means.flatten(1)).argmin(1) == labels).float().mean() > 0.6


@pytest.mark.parametrize("counts", [{"": 5}, {"": 1}, {"many": 40, "one": 1, "two/deep": 2}], ids=str)
def test_flat_uneven_and_tiny_folders_train(tmp_path, counts):
    run = run_tiny(tmp_path / "run", "posttrain.steps=3", data=write_images(tmp_path / "data", counts))
    model = priming.imagenet.load(run)
    assert model.classes == [name.partition("/")[0] or "all" for name in counts]
    assert model.sample().isfinite().all()


def test_litter_changes_nothing(tmp_path):
    clean = write_images(tmp_path / "clean", {"a": 2, "café": 3})
    messy = shutil.copytree(clean, tmp_path / "messy")
    write_images(messy, {".ipynb_checkpoints": 1, "__MACOSX/a": 1, "a/.thumbnails": 1, "empty": 0})
    for name in (".DS_Store", "README.md", "LICENSE", "a/Thumbs.db", "a/._0.png", "a/0.txt"):
        (messy / name).write_text("not an image")
    (messy / "a/loop").symlink_to(messy)
    os.mkfifo(messy / "a/pipe.png")
    (messy / "a/0.png").rename(messy / "a/0")
    (messy / "a/1.png").rename(messy / "a/1.PNG")
    (messy / "café").rename(messy / "cafe\N{COMBINING ACUTE ACCENT}")
    assert read(messy).fingerprint == read(clean).fingerprint


def test_a_class_with_no_readable_image_is_dropped_aloud(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"a": 2, "b": 0, "c": 1})
    (root / "b/photo.heic").write_bytes(b"unreadable")
    (root / "c/gone.jpg").symlink_to(tmp_path / "nowhere")
    assert sizes(read(root)) == {"a": 2, "c": 1}
    message = capsys.readouterr().err
    assert "photo.heic" in message and "gone.jpg" in message and "not classes: b" in message


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "val"), ("Training", "Testing"), ("seg_train", "seg_test"), ("train2017", "val2017")],
)
def test_splits_are_not_classes(tmp_path, train, test):
    root = write_images(tmp_path / "data", {f"{train}/a": 3, f"{train}/b": 2, "annotations": 0})
    assert sizes(read(root)) == {"a": 3, "b": 2} and not read(root, held_out=True).held_out
    write_images(root, {f"{test}/a": 1, f"{test}/b": 1})
    assert sizes(read(root)) == {"a": 3, "b": 2} and sizes(read(root, held_out=True)) == {"a": 1, "b": 1}


def test_a_train_can_be_a_vehicle(tmp_path):
    counts = {"bullet_train": 1, "bus": 1, "train": 2}
    assert sizes(read(write_images(tmp_path / "vehicles", counts))) == counts
    with pytest.raises(UserError, match="a class or the training split"):
        read(write_images(tmp_path / "unclear", {"train/a": 1, "extra/a": 1}))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 0}, "no images in .*data.*Accepted layouts"),
        ({"": 1, "a": 1}, "both at its top"),
        ({}, "not exist"),
    ],
)
def test_refusals(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        read(write_images(tmp_path / "data", counts))
