"""The commands, as a user meets them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from t2i.helpers import SHORT, pairs, write_files

import priming.t2i
from priming.core.pictures import save_grid, to_bytes
from priming.t2i.recipe import TextRecipe
from support import ROOT, contents


def read(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)


def test_help_needs_no_torch():
    code = "import sys, priming.t2i.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sampling(t2i, tiny_run):
    prompts = ["../a [red] bag", "猫 $x$"]
    Path("more.txt").write_text(prompts[1], encoding="utf-8-sig")
    t2i("sample", tiny_run, "--prompt", prompts[0], "--prompts=more.txt", "--num=4", "--seed=3", "--out=out")
    files = sorted(Path("out/images").iterdir())
    assert [file.name for file in files[:2]] == ["000000-a-red-bag.png", "000001-猫-x.png"]
    images = to_bytes(priming.t2i.load(tiny_run).sample(prompts, num=4, seed=3))
    assert torch.equal(torch.stack([read(file) for file in files]), images)
    assert not torch.equal(images[0], images[2])
    # The sheet's first row holds both images of the first prompt.
    assert torch.equal(read("out/grid.png")[:, 2:66:4, -66:-2:4], images[2])
    before = contents(Path("out"))
    assert "other samples" in t2i("sample", tiny_run, "--out=out", status=1).err
    assert contents(Path("out")) == before


def test_steps_and_guidance(t2i, tiny_run):
    assert "did not train this model at the levels [0.5]" in t2i("sample", tiny_run, "--steps=2").err
    assert "1 to 4 steps" in t2i("sample", tiny_run, "--steps=5", status=1).err
    assert "only for MiniT2I" in t2i("sample", tiny_run, "--guidance=2", status=1).err


def test_labels_in_other_scripts_are_drawn():
    for name in ("кот", "пёс"):
        save_grid(Path(f"{name}.png"), torch.ones(1, 3, 64, 64), 1, [name])
    assert read("кот.png")[:, :, :24].ne(read("пёс.png")[:, :, :24]).any()


def test_your_own_folder_from_start_to_end(t2i, tmp_path):
    write_files(tmp_path / "data" / "train", pairs(range(0, 200, 20), "серый"))
    write_files(tmp_path / "data" / "val", pairs(range(10, 110, 20), "серый"))
    options = ["--recipe=tiny", "--data=data", *(f"--set={each}" for each in SHORT)]
    assert "Ready: 5 samples" in t2i("prepare", *options).err
    planned = json.loads(t2i("plan", *options, "--json").out)
    t2i("pretrain", *options, "--out=run")
    t2i("posttrain", "--init=run", "--out=run")
    generator = priming.t2i.load("run").generator
    assert planned["parameters"] == sum(p.numel() for p in generator.parameters())
    assert "серый" not in json.dumps(
        json.loads(Path("run/model/config.json").read_text()), ensure_ascii=False
    )
    t2i("sample", "run", "--num=1", "--out=out")
    assert "серый" in next(Path("out/images").iterdir()).name
    result = json.loads(t2i("evaluate", "run", "--num=8", "--json").out)
    assert (result["reference"]["split"], result["reference"]["num_samples"]) == ("held-out", 5)
    t2i("stats", *options, "--held-out", "--out=real.npz")
    stored = json.loads(t2i("evaluate", "run", "--num=8", "--reference=real.npz", "--json").out)
    assert stored["metrics"] == pytest.approx(result["metrics"])
    assert "fd, fid, clip" in t2i("evaluate", "run", "--metric=geneval", status=1).err


def test_the_clip_score_pairs_each_image_with_its_caption(t2i, tiny_run, monkeypatch):
    from priming.t2i.data.garments import COLOURS

    class Hue(torch.nn.Module):
        """Sees colours alone, and perfectly."""

        def images(self, images):
            return F.normalize(images.mean((2, 3)))

        def texts(self, texts):
            return F.normalize(torch.tensor([COLOURS[text.split()[1]] for text in texts]).float())

    monkeypatch.setattr("priming.t2i.evaluation.Clip", lambda name: Hue())
    write_files(Path("data"), {f"{i}.txt": f"a {colour} bag" for i, colour in enumerate(COLOURS)})
    for i, dye in enumerate(COLOURS.values()):
        Image.new("RGB", (16, 16), dye).save(f"data/{i}.png")
    options = ["--data=data", "--metric=clip", "--num=70", "--set=device=cpu", "--json"]
    result = json.loads(t2i("evaluate", tiny_run, *options).out)
    prompts = [f"a {colour} bag" for colour in COLOURS]
    images = priming.t2i.load(tiny_run).sample(prompts, num=600)
    expected = 100 * (Hue().images(images) * Hue().texts(prompts * 100)).sum(1).mean().item()
    assert result["metrics"]["real_clip_score"] == pytest.approx(100)
    assert result["metrics"]["clip_score"] == pytest.approx(expected, abs=1) and expected < 95


def test_the_manual(tiny_run):
    page, common = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("t2i.md", "settings.md"))
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", page + common))))
    schema = TextRecipe.model_json_schema()
    assert {name for table in (schema, *schema["$defs"].values()) for name in table["properties"]} <= listed
    shutil.copytree(tiny_run, "runs/t2i-demo")
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), scope := {})
    assert scope["images"].shape == (8, 3, 16, 16)
