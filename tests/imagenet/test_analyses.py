import json
from pathlib import Path

import open_clip
import pytest
from PIL import Image
from safetensors.torch import save_file

from support import run_tiny, write_images


@pytest.fixture
def clip(tmp_path):
    """A small CLIP with random weights."""
    vision = {"image_size": 16, "patch_size": 4, "width": 64, "layers": 1}
    config = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": {"width": 16, "heads": 1, "layers": 1}}
    (folder := tmp_path / "clip").mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def test_neighbours_finds_a_copy(tmp_path, command, clip):
    data = write_images(tmp_path / "data", {"a": 70, "b": 2})
    run = run_tiny(tmp_path / "run", "posttrain.steps=0", data=data)
    command("sample", run, "--num=1", "--out=drawn")
    Path("drawn/images/000000-a.png").rename(data / "a/copy.png")
    command("neighbours", run, "--num=2", "--encoder", clip, "--out=found")
    first, second = json.loads(Path("found/neighbours.json").read_text())
    assert first["places"][0] == 70 and first["similarities"][0] > 0.999 > first["similarities"][1]
    assert (second["class"], len(second["places"])) == ("b", 2) and Image.open("found/grid.png").height == 134
    assert "Cannot load the CLIP" in command("neighbours", run, "--encoder=ViT-B-32", status=1).err


def test_align_covers_a_runs_checkpoints(command, finished_run):
    options = ["--classes=2", "--num=16", "--rank=4", "--probes=8", "--branch=pixels*"]
    output = command("align", finished_run, finished_run / "model", *options, "--out=a").out
    results = json.loads(Path("a/alignment.json").read_text())
    assert [(each["stage"], each["step"]) for each in results] == [("pretrain", 20), ("posttrain", 10)]
    assert all(each["alignment"]["pixels/0/map"] > 0 for each in results) and "pixels/0/map" in output
    assert Path("a/alignment.png").exists()
    assert "test_convnext/layer0/map" in command("align", finished_run, "--branch=x", status=1).err
