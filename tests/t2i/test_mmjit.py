"""The generator, its samplers and the released layouts, against the reference code's outputs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from t2i.helpers import task_for, train

import priming.t2i
from priming.core.corruption import LogitNormal
from priming.core.errors import UserError
from priming.core.losses.reconstruction import reconstruction_loss
from priming.core.snapshot import Snapshot
from priming.t2i import released, samplers
from priming.t2i.generator import Architecture, Generator
from support import shared

NATIVE, HUB = "golden/t2i/mmjit_native.pt", "golden/t2i/mmjit_hub"


@pytest.fixture
def io():
    return load_file(shared("golden/t2i/mmjit_io.safetensors"))


def assert_matches(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "weights", "expected"),
    [
        (NATIVE, None, "out"),
        (NATIVE, "ema", "out_ema"),
        (HUB, None, "out"),
        (f"{HUB}/transformer", None, "out"),
        (f"{HUB}/transformer/{released.FLOW_WEIGHTS}", None, "out"),
    ],
)
def test_released_layouts(io, device, source, weights, expected):
    generator = priming.t2i.load(shared(source), weights, device).generator
    assert_matches(
        generator(io["x"].to(device), (io["text"].to(device), io["mask"].to(device))), io[expected]
    )


def test_the_first_joint_block(io):
    generator, seen = priming.t2i.load(shared(NATIVE)).generator, []
    generator.blocks[0].register_forward_hook(lambda _, before, after: seen.extend([*before[:2], *after]))
    generator(io["x"], (io["text"], io["mask"]))
    for got, name in zip(seen, ["txt_in", "img_in", "txt_block0", "img_block0"], strict=True):
        assert_matches(got, io[f"mid_{name}"])


@pytest.mark.parametrize("steps", [2, 4])
def test_a_few_steps(io, monkeypatch, steps):
    model, noises = priming.t2i.load(shared(NATIVE)), iter([io["x"], *(2 * io["renoise"])])
    text, sampler = (io["text"], io["mask"]), model.sampler(steps)
    unclamped = samplers.few_steps(
        model.generator, text, sampler.levels, [io["x"], *(2 * io["renoise"])].__getitem__
    )
    assert_matches(unclamped, io[f"sample_{steps}step"])
    monkeypatch.setattr(model, "noise", lambda *_: next(noises))
    model.config["recipe"]["precision"] = "fp32"
    assert_matches(model.generate(text, None, sampler), (unclamped / 2 + 0.5).clamp(0, 1))


def test_a_flow_model_uses_its_own_sampler(io, monkeypatch):
    model = priming.t2i.load(shared(HUB))
    assert model.sampler().describe() == {"steps": 100, "guidance": 2.5}
    monkeypatch.setattr(model, "noise", lambda *_: io["x"])
    model.config["recipe"]["precision"] = "fp32"
    assert_matches(model.generate((io["text"], io["mask"]), None, model.sampler(3)) * 2 - 1, io["flow_euler"])


def test_the_weighted_loss_of_stage_1(io):
    class Levels:
        def normal(self, purpose):
            return (io["recon_s"].logit() - 0.8) / 0.8

    recipe = task_for(recipe="b-lognormal").recipe
    assert isinstance(recipe.pretrain.corruption, LogitNormal)
    corrupted = recipe.pretrain.corruption(io["recon_x0"], recipe.noise_std * io["recon_z"], Levels())
    prediction = priming.t2i.load(shared(NATIVE)).generator(corrupted.input, (io["text"], io["mask"]))
    loss = reconstruction_loss(prediction, io["recon_x0"], corrupted.weight, recipe.pretrain.adaptive).loss
    assert loss.item() == pytest.approx(io["recon_loss"].item(), rel=1e-4)


@pytest.mark.parametrize("size", ["B/16", "B/32", "L/16"])
def test_full_sizes_take_the_released_tensors(size):
    spec = json.loads(shared("golden/t2i/mmjit_keys.json").read_text())[size]
    config = spec["config"] | {"t5_name": "/models/flan-t5-large", "prompt_length": 256}
    architecture = Architecture(**released.architecture_of(config))
    assert architecture.text.name == "google/flan-t5-large"
    with torch.device("meta"):
        ours = {name: list(x.shape) for name, x in Generator(architecture).state_dict().items()}
    for layout in (0, 1):
        assert (
            released.live_tensors({row[layout]: row[2] for row in spec["tensors"]}, architecture.depth)
            == ours
        )


def test_every_parameter_gets_a_gradient(io):
    generator = priming.t2i.load(shared(NATIVE)).generator
    generator(io["x"], (io["text"], io["mask"])).square().sum().backward()
    assert [name for name, p in generator.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize("change", [{"compat_checkpoint_arch": True}, {"model_variant": "mean_flow"}])
def test_other_networks_are_refused(change):
    stored = torch.load(shared(NATIVE))
    torch.save(stored | {"config": stored["config"] | change}, "other.pt")
    with pytest.raises(UserError, match="another network"):
        priming.t2i.load("other.pt")


def test_faulty_files_are_refused(tmp_path):
    stored = torch.load(shared(NATIVE))
    del stored["model"]["final.bias"]
    torch.save(stored, "short.pt")
    with pytest.raises(UserError, match=r"final\.bias"):
        priming.t2i.load("short.pt")
    shutil.copy(shared(f"{HUB}/transformer/{released.FLOW_WEIGHTS}"), tmp_path)
    with pytest.raises(UserError, match=r"config\.json beside it"):
        priming.t2i.load(tmp_path)


def test_a_flow_model_comes_from_the_hub_with_its_config(hub, io):
    for file in shared(f"{HUB}/transformer").iterdir():
        shutil.copy(file, hub)
    model = priming.t2i.load(f"hf:MiniT2I/MiniT2I/minit2i-b-16/transformer/{released.FLOW_WEIGHTS}")
    assert_matches(model.generator(io["x"], (io["text"], io["mask"])), io["out"])


def test_stage_2_turns_a_flow_model_into_a_one_step_model(tmp_path, monkeypatch):
    settings = ["posttrain.steps=1", "posttrain.optimiser.lr=1e-5", "model.text.name=bytes"]
    # The mock names a text encoder that is not of its width, so this run has to read bytes.
    with pytest.raises(UserError, match="does not fit this run"):
        train(tmp_path / "other", *settings, verb="posttrain", init=shared(HUB))
    folder = shutil.copytree(shared(f"{HUB}/transformer"), tmp_path / "flow", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"llm": "bytes"}))
    run = train(tmp_path / "run", *settings, verb="posttrain", init=folder)
    before, after = (
        priming.t2i.load(folder).generator.state_dict(),
        Snapshot.load(run, "t2i").weights["online"],
    )
    assert 0 < max((after[name] - x).abs().max() for name, x in before.items()) < 2e-5
    assert priming.t2i.load(run).sampler().describe() == {"steps": 1, "levels": (1.0,)}
