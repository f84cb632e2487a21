"""The paper's recipes: their values, their cost, and that each of them runs."""

import json

import pytest
import torch

import priming.imagenet
from priming.core import actions
from priming.core.recipe_files import read_recipe, recipe_names
from priming.core.train import loop
from priming.core.train.flops import flop_counter
from priming.core.train.optimiser import Optimiser
from priming.core.train.plan import plan
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageTask
from support import metrics_of, run_tiny, shared, tiny_task, write_images

PAPER = [name for name in recipe_names(RECIPES) if name[1] == "-"]
VIT = "{embed_dim=32,depth=1,num_heads=2}"
SMALL = {
    "lpips": "architecture={widths=[4,4,4,4,4]}",
    "convnext-v2": "size=32,architecture={widths=[8,8,8,8],depths=[1,1,1,1]}",
    "convnext-v2-pooled": "size=32,architecture={widths=[8,8,8,8],depths=[1,1,1,1]}",
    "resnet-mae": "architecture={width=8,depths=[2,2],fold=4}",
    "inception": "size=75",
}


def task_of(name, *assignments):
    return actions.read_task(ImageTask, RECIPES, name, None, ["device=cpu", *assignments])


def untrained(name, sizes):
    """Assignments that give a recipe's encoders random weights, and `sizes(encoder's name)`."""
    table = read_recipe(name, RECIPES)
    lists = {"pretrain.perceptual": table["pretrain"]["perceptual"], "posttrain": table["posttrain"]}
    return [
        f"{key}.encoders.{index}={{pretrained=false{sizes(encoder['name'])}}}"
        for key, stage in lists.items()
        for index, encoder in enumerate(stage["encoders"])
    ]


def reduced(name, *assignments):
    sets = untrained(name, lambda encoder: "," + SMALL.get(encoder, f"size=32,architecture={VIT}"))
    sets += ["model={resolution=32,width=32,depth=1,heads=2}", "precision=fp32", "data.packaged=true"]
    sets += [
        "pretrain={steps=2,batch=4,perceptual.crop=32}",
        "posttrain={steps=2,groups=2,active=4,reference=4,real=4}",
    ]
    if "rae" in name:
        sets.append(
            "model.rae={pretrained=false,width=32,depth=4,heads=2,decoder_width=16,decoder_depth=1,decoder_hidden=24}"
        )
    return task_of(name, *sets, *["posttrain.objective.warmup=16"] * ("fd" in name), *assignments)


def test_there_is_a_recipe_for_each_of_the_papers_rows():
    ablations = [
        f"b-160-{name}" for name in ("no-perceptual", "masking", "rae", "energy", "laplacian", "sim")
    ]
    assert set(PAPER) >= {"b-80", "b-160", "l-80", "l-160", "b-80-fd", "l-160-fd", *ablations}


@pytest.mark.parametrize("name", PAPER)
def test_each_runs_both_stages_at_reduced_size(tmp_path, name):
    data = write_images(tmp_path / "data", {"a": 5, "b": 5})
    loop.train(reduced(name, f"data.path={data}"), tmp_path / "run")
    lines = metrics_of(tmp_path / "run")
    assert [line["stage"] for line in lines] == 2 * ["pretrain"] + 2 * ["posttrain"]
    assert all(line["grad_norm"] > 0 for line in lines)
    assert ("lpips" in lines[0]) == (name not in ("b-160-no-perceptual", "b-160-rae"))
    assert priming.imagenet.load(tmp_path / "run").sample().shape == (2, 3, 32, 32)


@pytest.mark.parametrize("kind", [Pretrain, Posttrain])
def test_full_size_priming_b_takes_a_real_step(kind):
    """The generator, LPIPS and ConvNeXt are whole. ResNet-MAE is narrowed, or it would take 8.5 GB."""
    sets = untrained("b-160", lambda name: ",architecture.width=64" * (name == "resnet-mae"))
    sets += ["data.packaged=true", "pretrain={batch=1,micro_batch=1}", "precision=fp32"]
    task = task_of("b-160", *sets, "posttrain={groups=1,active=2,reference=2,real=2,micro_batch=2}")
    task.dataset = task_of("b-160").outline()
    task.dataset.pixels = torch.randint(256, (1, 256, 256, 3), dtype=torch.uint8).numpy()
    model = task.model_type(loop.describe(task))
    assert sum(p.numel() for p in model.parameters()) == 115_063_936
    stage, before = kind(task, model), model.generator.final.weight.clone()
    assert stage.accumulate(stage.fetch(0), 0)["loss"].isfinite()
    optimiser = Optimiser(
        model.generator, stage.settings.optimiser.model_copy(update={"name": "adamw"}), False
    )
    assert optimiser.clip() > 0
    optimiser.step(1e-3)
    assert not torch.equal(model.generator.final.weight, before)


def test_the_plan_of_b_160_has_the_papers_figures(command, hub):
    """The paper's GFLOPs of a forward pass: generator 63.6, ResNet-MAE 233.8, ConvNeXt and VGG16 30.7."""
    result = json.loads(command("plan", "--recipe", "b-160", "--json").out)
    assert result["parameters"] == 115_063_936
    wanted = {
        "pretrain": {"generator": 3 * 63.6, "lpips": 3 * 30.7, "convnext-v2-pooled": 3 * 30.7},
        "posttrain": {"generator": 4 * 63.6, "resnet-mae": 5 * 233.8, "convnext-v2": 5 * 30.7},
    }
    for stage, networks in wanted.items():
        for name, gflops in networks.items():
            assert result[stage]["networks"][name]["flops_per_update"] == pytest.approx(
                1024e9 * gflops, rel=0.01
            )
    assert result["posttrain"]["networks"]["resnet-mae"]["parameters"] == 2_127_119_360
    assert result["posttrain"]["flops_per_update"] < 1650e12 and not result["posttrain"]["replay"]
    assert result["total_flops"] == result["pretrain"]["flops"] + result["posttrain"]["flops"]
    assert any(each["bytes"] == 10_756_285_387 for each in result["downloads"])


def test_lean_b_160_plans_under_half_of_the_papers_stage_two():
    result = plan(task_of("b-160-lean", "pretrain.steps=0", "evaluate.metrics=['fid']"))["posttrain"]
    passes = 2 * 1024 + 16 * 96 / 4
    assert result["networks"]["resnet-mae"]["flops_per_update"] == pytest.approx(passes * 233.8e9, rel=0.01)
    assert result["flops"] <= 23.7e18 and result["memory"] <= 80 * 2**30 and not result["replay"]


def test_a_small_card_plans_a_replay():
    """The paper's 1,893 TFLOPs replay the encoders. Ours also replay the generator."""
    result = plan(task_of("b-160", "pretrain.steps=0", "evaluate.metrics=['fid']"), memory=24)["posttrain"]
    assert result["replay"] and result["memory"] <= 24 * 2**30
    assert result["flops_per_update"] == pytest.approx(1893e12 + 1024 * 63.6e9, rel=0.01)


def test_the_plan_of_l():
    result = plan(task_of("l-160", "posttrain.steps=0", "evaluate.metrics=['fid']"))
    assert result["parameters"] == 405_045_120
    assert result["pretrain"]["flops_per_update"] == pytest.approx(1024 * 851e9, rel=0.02)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("b-160", []),
        ("b-160", ["posttrain.micro_batch=3", "posttrain.steps=30"]),
        ("b-160-rae", ["posttrain.scale=pair-rms"]),
        ("b-160", ["posttrain={reference=0, hold=2, scale='pair-rms'}"]),
        ("b-80-fd", ["posttrain.micro_batch=4"]),
    ],
)
def test_the_plan_agrees_with_a_counted_run(tmp_path, name, settings):
    task = reduced(name, f"data.path={write_images(tmp_path / 'data', {'a': 40, 'b': 40})}", *settings)
    planned, model = plan(task), task.model_type(loop.describe(task))
    for kind in (Pretrain, Posttrain):
        stage = kind(task, model)
        stage.choose_micro_batch()
        hold = getattr(stage.settings, "hold", 1)
        with flop_counter() as once:
            stage.set_up(None)
        with flop_counter() as update:
            for step in range(hold, 2 * hold):
                stage.accumulate(stage.fetch(step), step)
                Optimiser(model.generator, stage.settings.optimiser, False).step(1e-3)
        assert planned[kind.name]["flops_per_update"] == pytest.approx(
            update.get_total_flops() / hold, rel=0.02
        )
        total = once.get_total_flops() + stage.settings.steps * update.get_total_flops() / hold
        assert planned[kind.name]["flops"] == pytest.approx(total, rel=0.02)


def test_a_gated_model_stops_the_run_before_any_work(tmp_path, command, hub):
    data = write_images(tmp_path / "data", {"a": 2})
    assert "Give --data" in command("train", "--recipe", "b-160", status=1).err
    assert "does not exist" in command("train", "--recipe", "b-160", "--data", "dta", status=1).err
    message = command(
        "train", "--recipe=b-160", "--data", data, f"--set=data.cache={tmp_path}/cache", status=1
    ).err
    assert "convnextv2" in message and "hf auth login" in message and "pretrained" in message
    assert {path.name for path in tmp_path.iterdir()} == {"data", "hub"}


@pytest.mark.parametrize("stage", ["pretrained", "posttrained"])
def test_the_authors_checkpoints_sample_score_and_train_on(tmp_path, command, hub, stage):
    file = shared(f"golden/imagenet/generator_{stage}.pth")
    (hub / file.name).symlink_to(file)
    command("sample", f"someone/priming/checkpoints/{file.name}", "--num", 2, "--class", 3)
    result = json.loads(
        command("evaluate", file, "--recipe=tiny", "--set=data.packaged=true", "--num=8", "--json").out
    )
    assert (result["weights"], f"{result['stage']}ed") == ("ema", stage)
    sets = ["posttrain={steps=1,optimiser.warmup=1}"]  # The first update has a rate of 0.
    run = run_tiny(tmp_path / "run", *sets, verb="posttrain", init=file)
    torch.testing.assert_close(*(priming.imagenet.load(x, "online").state_dict() for x in (run, file)))


def test_ema_weights_alone_load_and_other_files_do_not(tmp_path, command):
    from safetensors.torch import save_file

    file = shared("golden/imagenet/generator_pretrained.pth")
    shadow = torch.load(file, weights_only=True)["model_ema"]["shadows"]["0.9999"]
    save_file({name.removeprefix("net."): x for name, x in shadow.items()}, "ema.safetensors")
    torch.testing.assert_close(*(priming.imagenet.load(x).state_dict() for x in ("ema.safetensors", file)))
    assert "no online weights" in command("sample", "ema.safetensors", "--weights=online", status=1).err
    torch.save({"model": {"weight": torch.ones(1)}}, "other.pth")
    torch.save({"model": tmp_path}, "code.pth")
    (tmp_path / "cut.pth").write_bytes(file.read_bytes()[:9999])
    for name, message in {"other": "is not a checkpoint", "code": "loaded safely", "cut": "damaged"}.items():
        assert message in command("sample", f"{name}.pth", status=1).err


def test_stage_two_starts_from_any_kept_checkpoint(tmp_path):
    first = run_tiny(tmp_path / "first", "keep_every=5", "posttrain.steps=0")
    kept = first / "checkpoints/pretrain-00000005.safetensors"
    second = run_tiny(
        tmp_path / "second", "posttrain={steps=1,optimiser.warmup=1}", verb="posttrain", init=kept
    )
    torch.testing.assert_close(*(priming.imagenet.load(x, "online").state_dict() for x in (second, kept)))


def test_the_papers_average_is_constant_and_a_short_runs_is_not_stuck():
    assert {task_of("b-80").recipe.pretrain.ema_decay(step) for step in (0, 10**5)} == {0.9999}
    assert task_of("b-160-masking").recipe.posttrain.ema_decay(0) == 0.999
    assert (
        tiny_task("pretrain.ema_warmup=false", "pretrain.steps=8000").recipe.pretrain.ema_decay(0) ** 8000
        < 1e-4
    )
