import tomllib
from pathlib import Path

import pytest
import tomli_w

from priming.core.errors import UserError
from priming.core.recipe_files import override, read_recipe, recipe_names, validate
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageRecipe


def load(source="tiny", *assignments):
    return validate(override(read_recipe(source, RECIPES), assignments), ImageRecipe)


@pytest.mark.parametrize("name", recipe_names(RECIPES))
def test_packaged_recipes_survive_being_written_out(name):
    recipe = load(name)
    assert validate(tomllib.loads(tomli_w.dumps(recipe.to_table())), ImageRecipe) == recipe


def test_files_extend_each_other_and_anchor_their_paths(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "base.toml").write_text('extends = "tiny"\nseed = 3\n[data]\npath = "photos"')
    (folder / "top.toml").write_text('extends = "base.toml"\n[pretrain.optimiser]\nlr = 0.5')
    recipe = load("mine/top.toml")
    assert (recipe.seed, recipe.data.path) == (3, folder / "photos")
    assert (recipe.pretrain.optimiser.lr, recipe.pretrain.optimiser.name) == (0.5, "muon")


def test_a_file_saved_by_windows():
    Path("r.toml").write_bytes('extends = "tiny"\r\ndescription = "café"\r\n'.encode("utf-8-sig"))
    assert load("r.toml").description == "café"


def test_the_noise_level_follows_the_resolution_and_is_recorded():
    levels = [load("small", f"model.resolution={side}").pretrain.corruption.level for side in (32, 256)]
    assert levels == [0.6667, 0.8]


def test_assignments():
    recipe = load(
        "tiny",
        "pretrain.optimiser.lr = 1e-4",
        "pretrain.corruption.level=.5",
        "posttrain.encoders.1.size=24",
        "posttrain.objective.epsilon=0.05",
        "data.flip=True",
    )
    assert recipe.pretrain.optimiser.lr == 1e-4 and recipe.pretrain.corruption.level == 0.5
    assert recipe.posttrain.encoders[1].size == 24 and recipe.posttrain.objective.epsilon == {0.05: 1}
    assert recipe.data.flip


def test_changing_a_kind_drops_the_old_kinds_settings():
    assert load("demo", "posttrain.objective.kind=energy").posttrain.objective.kind == "energy"
    assert load("demo", "posttrain.objective.kind=ot") == load("demo")
    recipe = load("demo", "posttrain.objective.decay=0.5", "posttrain.objective.kind=frechet")
    assert recipe.posttrain.objective.decay == 0.5


def test_another_spelling_of_a_training_encoder_is_not_held_out():
    with pytest.raises(UserError, match=r"training uses resnet18\.a1_in1k"):
        load("demo", "evaluate.encoder.name=resnet18")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("posttrain.stpes=5", "no setting posttrain.stpes. Did you mean posttrain.steps"),
        ("pretrain.lr=1", "Did you mean pretrain.optimiser.lr"),
        ("posttrain.objective.epsilom=1", "Did you mean posttrain.objective.epsilon"),
        ("pretrain.steps=-1", "pretrain.steps = -1: .* greater than or equal to 0"),
        ("pretrain.optimiser.lr=nan", "finite"),
        ("model.patch=5", "model: resolution 16 must be a multiple of patch 5"),
        ("posttrain.objective.kind=mmd", "'ot', 'energy', 'laplacian', 'frechet'"),
        ("posttrain.encoders.7.size=1", "list position from 0 to 1"),
        ("evaluate.encoder.name=test_convnext", "must name another encoder"),
        ("evaluate.encoder.name=resnet51", "no model called 'resnet51'"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(UserError, match=message) as error:
        load("tiny", assignment)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'extends = "r.toml"', "extends itself"),
        (b'extends = "tinny"', "no recipe 'tinny'"),
        (b"seed = ", "not valid TOML"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"seed = 1", "lacks model"),
    ],
)
def test_a_bad_file_is_explained(content, message):
    Path("r.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load("r.toml")
