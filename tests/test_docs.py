"""The manual's code runs, and its list of settings is complete."""

import re
import shutil

import pytest
import torch

from priming.core.recipe_files import read_recipe, validate
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageRecipe
from support import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_loop_of_your_own():
    generator = torch.nn.Conv2d(3, 3, 1)
    before, optimiser = generator.weight.clone(), torch.optim.SGD(generator.parameters(), 0.1)
    scope = {"torch": torch, "device": "cpu", "loader": [torch.rand(4, 3, 32, 32)]}
    scope |= {"generator": generator, "optimiser": optimiser}
    exec("\n".join(blocks("own-loop.md", "python")), scope)
    assert not torch.equal(generator.weight, before) and scope["solved"].converged.all()


def test_sampling_in_python(finished_run):
    shutil.copytree(finished_run, "runs/imagenet-demo")
    exec(*blocks("runs.md", "python"), scope := {})
    assert scope["images"].shape == (8, 3, 16, 16)


def test_the_example_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text(*blocks("settings.md", "toml"))
    assert validate(read_recipe("mine.toml", RECIPES), ImageRecipe).posttrain.objective.kind == "energy"


SCHEMA = ImageRecipe.model_json_schema()


@pytest.mark.parametrize("table", [SCHEMA, *SCHEMA["$defs"].values()], ids=lambda table: table["title"])
def test_every_setting_is_listed(table):
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", page("settings.md")))))
    assert set(table["properties"]) <= listed
