"""Small text-to-image runs and data sets."""

import io
import tarfile

import numpy as np
import torch
from PIL import Image

from priming.core import actions
from priming.core.snapshot import Snapshot
from priming.core.train import loop
from priming.t2i.cli import RECIPES
from priming.t2i.task import TextTask
from support import metrics_of

SHORT = ("pretrain.steps=4", "posttrain.steps=2")


def task_for(*assignments, data=None, recipe="tiny", verb="train", init=None):
    request = actions.Request(verb, recipe, data, None, ["device=cpu", *assignments], init)
    return actions.plan_run(TextTask, RECIPES, request)[0]


def train(out, *assignments, **options):
    loop.train(task_for(*assignments, **options), out)
    return out


def assert_same_run(run, expected, tolerance=0.0):
    got, want = (Snapshot.load(each, "t2i").weights for each in (run, expected))
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
    got, want = ([[m["loss"], m["grad_norm"]] for m in metrics_of(each)] for each in (run, expected))
    np.testing.assert_allclose(got, want, rtol=5e-3)


def png(shade):
    """A flat image, by which a test can tell which one it has."""
    file = io.BytesIO()
    Image.new("RGB", (20, 24), (shade, shade, shade)).save(file, "PNG")
    return file.getvalue()


def pairs(shades, word="shade"):
    """Files in which each caption names its image's shade."""
    ends = {"png": png, "txt": lambda shade: f"{word} {shade}\n".encode()}
    return {f"{shade:03d}.{end}": make(shade) for shade in shades for end, make in ends.items()}


def write_shard(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def contents_of(dataset):
    """(caption, shade) of each sample, as training gets them under the `bytes` encoder."""
    images, (tokens, mask) = dataset.load(np.arange(len(dataset)))
    captions = [bytes(row[real][:-1].tolist()).decode() for row, real in zip(tokens, mask, strict=True)]
    return list(zip(captions, images[:, 0, 0, 0].tolist(), strict=True))
