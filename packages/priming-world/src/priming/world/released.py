"""Checkpoints in DriftWorld's layout, which the Priming authors' trainer writes too."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from priming.core.errors import UserError
from priming.core.recipe_files import read_recipe, validate
from priming.core.snapshot import Snapshot
from priming.core.storage import load_foreign, renamed
from priming.world.cli import RECIPES
from priming.world.recipe import WorldRecipe

RENAMES = {
    r"^(module\.|_orig_mod\.|unet\.)+|\.resblocks": "",
    r"^d_blocks": "down",
    r"^u_blocks": "up",
    r"^mid_blocks": "middle",
    r"(norm|norm_out)\.norm\.": r"\1.",
    r"(samples\.\d+)\.conv": r"\1",
}
PREFIXES = {"online": "model.", "ema": "ema_model."}
GUIDANCE = {"rt1": 2.5, "bridge": 3.0}
"""The scales at which DriftWorld evaluates its checkpoints."""
GUIDED = {
    "": ["cond_proj.2.bias"],
    "action_tokenizer.": ["action_tokenizer.token_mlp.3.bias", "action_tokenizer.null_token"],
}
"""Where each guidance network is, and the biases that its output is added to."""
VAE_STRIDE = 8


def read_checkpoint(file: Path, guidance: float | None = None) -> Snapshot:
    """A training checkpoint, or one network's weights."""
    stored = load_foreign(file)
    try:
        found = {which: renamed(tensors, RENAMES) for which, tensors in _networks(stored).items()}
        default = "ema" if "ema" in found else "online"
        own, step = found[default], int(stored.get("step", 0))
        name = "bridge" if "action_tokenizer.null_token" in own else "rt1"
        # Priming's authors leave this layer at zero, and always pass a scale of 1.
        guided = "cfg_proj.2.weight" in own and bool(own["cfg_proj.2.weight"].any())
        guidance = (GUIDANCE[name] if guided else 1) if guidance is None else guidance
        weights = {which: fold_guidance(tensors, guidance) for which, tensors in found.items()}
        sizes, channels, width = _sizes(own), len(own["conv_out.bias"]), own["act_emb.0.weight"].shape[1]
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
        raise UserError(f"{file} is not a checkpoint of Priming's or of DriftWorld's ({error!r}).") from None
    table = read_recipe(name, RECIPES)
    recipe = validate(table | {"model": table["model"] | sizes}, WorldRecipe)
    config = {
        "task": "world",
        "architecture": recipe.to_table()["model"],
        "latent_shape": [channels, *[recipe.model.resolution // VAE_STRIDE] * 2],
        "actions": {"kind": name, "width": width},
        "action_statistics": None,
        "listing": None,
        "guidance": guidance,
        "weights": default,
        "stage": "posttrain",
        "step": step,
        "data": {"fingerprint": None, "packaged": False},
        "init": None,
        "training_encoders": sorted(encoder.label for encoder in recipe.posttrain.encoders),
        "recipe": recipe.to_table(),
    }
    return Snapshot(config, weights)


def fold_guidance(tensors: dict[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The same network at one guidance scale. Its embedding is then a constant, which biases can hold."""
    tensors = {name: x.float() for name, x in tensors.items()}
    for prefix, biases in GUIDED.items():
        if f"{prefix}cfg_fourier.weight" in tensors:
            angles = 2 * math.pi * torch.tensor(float(scale)) * tensors[f"{prefix}cfg_fourier.weight"][0]
            first, second = (
                [tensors[f"{prefix}cfg_proj.{i}.{k}"] for k in ("weight", "bias")] for i in (0, 2)
            )
            embedded = F.linear(F.silu(F.linear(torch.cat([angles.cos(), angles.sin()]), *first)), *second)
            tensors |= {name: tensors[name] + embedded for name in biases}
    return {name: x for name, x in tensors.items() if "cfg_" not in name}


def _networks(stored: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
    tensors = renamed(stored.get("model", stored), {r"^(module\.|_orig_mod\.)+": ""})
    found = {
        which: {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
        for which, prefix in PREFIXES.items()
    }
    return {which: network for which, network in found.items() if network} or {"ema": tensors}


def _sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The files hold no description of the network."""
    blocks = [name.split(".")[1] for name in weights if name.startswith("down.") and "conv1.bias" in name]
    levels, token = sorted(set(blocks), key=int), weights.get("action_tokenizer.null_token")
    return {
        "history": weights["conv_in.weight"].shape[1] // len(weights["conv_out.bias"]) - 1,
        "widths": [len(weights[f"down.{level}.0.conv1.bias"]) for level in levels],
        "depths": [blocks.count(level) for level in levels],
        "attention": [f"down.{level}.0.attn.qkv_proj.bias" in weights for level in levels],
        "condition_width": len(weights["cond_proj.2.bias"]),
        "token_width": 0 if token is None else token.shape[-1],
    }
