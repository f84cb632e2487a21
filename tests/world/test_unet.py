"""The network against DriftWorld's own outputs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import priming.world
from priming.core.errors import UserError
from priming.core.precision import full_precision
from priming.core.recipe_files import read_recipe, validate
from priming.core.storage import renamed
from priming.world.cli import RECIPES
from priming.world.released import RENAMES
from priming.world.rollout import roll
from priming.world.unet import Architecture, UNet
from support import golden, shared

variants = pytest.mark.parametrize("variant", ["rt1", "bridge"])
FILES = {"tiny": "tiny.pth", "wide": "wide.safetensors"}


def run(model, io, rows=slice(None)):
    noise, history, actions = (io[key][rows].to(model.device) for key in ("noise", "history", "actions"))
    with torch.no_grad(), full_precision(model.device):
        return model.generator(noise, (history, actions)).cpu()


@variants
@pytest.mark.parametrize(
    ("size", "weights", "key"),
    [("tiny", None, "output"), ("tiny", "online", "output_online"), ("wide", None, "output")],
)
def test_outputs_at_each_guidance_scale(variant, size, weights, key, device):
    io, _ = golden(f"world/{variant}_{size}_io")
    for row, alpha in enumerate(io["alpha"].tolist()):
        model = priming.world.load(shared(f"golden/world/{variant}_{FILES[size]}"), weights, device, alpha)
        torch.testing.assert_close(run(model, io, [row])[0], io[key][row], rtol=0, atol=2e-5)


@variants
def test_a_file_without_guidance_layers(variant, tmp_path):
    io, _ = golden(f"world/{variant}_wide_io")
    tensors = load_file(shared(f"golden/world/{variant}_wide.safetensors"))
    save_file({name: x for name, x in tensors.items() if "cfg_" not in name}, tmp_path / "bare.safetensors")
    output = run(priming.world.load(tmp_path / "bare.safetensors"), io)
    torch.testing.assert_close(output, io["output_no_guidance"], rtol=0, atol=2e-5)


@pytest.mark.parametrize(("variant", "scale"), [("rt1", 2.5), ("bridge", 3.0)])
def test_the_default_scale_is_the_authors(variant, scale, tmp_path):
    file = shared(f"golden/world/{variant}_tiny.pth")
    assert priming.world.load(file).config["guidance"] == scale

    stored = torch.load(file, weights_only=True)  # As Priming's authors write it, with frozen networks.
    for prefix in ("model", "ema_model"):
        stored["model"][f"{prefix}.cfg_proj.2.weight"].zero_()
    stored["model"] |= {"dinov3.cls_token": torch.ones(1), "feat_vae.encoder.weight": torch.ones(1)}
    torch.save(stored | {"optimizer": {}}, tmp_path / "theirs.pth")
    assert priming.world.load(tmp_path / "theirs.pth").config["guidance"] == 1


@variants
def test_rollouts(variant):
    io, config = golden(f"world/{variant}_tiny_rollout")
    model = priming.world.load(shared(f"golden/world/{variant}_tiny.pth"), guidance=io["alpha"].item())
    frames = list(io["latents"][:, :4].unbind(1))
    with torch.no_grad():
        for start in range(4, 15, config["chunk"]):
            noises = io["noise"][:, start - 4 : start - 4 + config["chunk"]].unbind(1)
            frames += roll(
                model.generator, io["latents"][:, start - 4 : start], io["actions"][:, start - 4 :], noises
            )
    torch.testing.assert_close(torch.stack(frames, 1), io["output"], rtol=0, atol=5e-5)


@pytest.mark.parametrize(("variant", "columns"), [("rt1", 10), ("bridge", 7)])
def test_the_full_network_has_the_released_tensors(variant, columns):
    released = renamed(json.loads(shared(f"golden/world/{variant}_full_keys.json").read_text()), RENAMES)
    with torch.device("meta"):
        network = UNet(validate(read_recipe(variant, RECIPES)["model"], Architecture), (16, 32, 32), columns)
    ours = {name: list(x.shape) for name, x in network.state_dict().items()}
    assert ours == {name: shape for name, shape in released.items() if "cfg_" not in name}


@pytest.mark.parametrize(("columns", "history", "side"), [(1, 1, 6), (14, 3, 36)])
def test_any_action_width_and_history(columns, history, side):
    sizes = {"widths": (8, 8), "depths": (1, 1), "attention": (False, True), "token_width": 8}
    network = UNet(Architecture(resolution=side, history=history, **sizes), (3, side, side), columns)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    frames, actions = torch.randn(2, history, 3, side, side), torch.randn(2, history, columns)
    output = network(torch.randn(2, 3, side, side), (frames.requires_grad_(), actions.requires_grad_()))
    output[0].square().sum().backward()
    assert output.shape == (2, 3, side, side)
    assert actions.grad[0].all() and frames.grad[0].all() and not actions.grad[1].any()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_other_files_and_sizes_are_refused(tmp_path):
    torch.save({"model": {"weight": torch.ones(1)}}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="not a checkpoint of Priming's or of DriftWorld's"):
        priming.world.load(tmp_path / "other.pth")
    sizes = {"resolution": 8, "widths": [112], "depths": [1], "attention": [False]}
    with pytest.raises(UserError, match="multiples of 32"):
        validate(sizes, Architecture)
