"""The checkpoints of the paper's authors."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from priming.core.errors import UserError
from priming.core.recipe import STAGES
from priming.core.recipe_files import read_recipe, validate
from priming.core.snapshot import Snapshot
from priming.core.storage import load_foreign, renamed
from priming.imagenet import names
from priming.imagenet.cli import RECIPES
from priming.imagenet.task import ImageRecipe

RENAMES = {
    r"^(module\.|_orig_mod\.|net\.)+|\.linear(?=\.(weight|bias)$)": "",
    r"x_embedder\.proj1": "patch_embed",
    r"x_embedder\.proj2": "patch_widen",
    r"y_embedder\.embedding_table\.embedding": "label_embed",
    r"final_layer\.norm": "final_norm",
    r"final_layer\.linear": "final",
}
PRETRAINED_EMA = "0.9999"
"""The files do not state their stage, but label their average with its decay."""


def read_checkpoint(file: Path) -> Snapshot:
    """A training checkpoint of either stage, or a file of EMA weights alone."""
    stored = load_foreign(file)
    try:
        found, stage, step = {"ema": stored}, "posttrain", 0
        if "model" in stored:
            shadows = (stored.get("model_ema") or {}).get("shadows", {})
            found = {"online": stored["model"], **dict(zip(["ema"], shadows.values(), strict=False))}
            stage, step = (
                "pretrain" if PRETRAINED_EMA in shadows else stage,
                int(stored.get("current_step", 0)),
            )
        weights = {which: renamed(dict(tensors), RENAMES) for which, tensors in found.items()}
        default = "ema" if "ema" in weights else "online"
        architecture, count = _sizes(weights[default]), len(weights[default]["label_embed.weight"]) - 1
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError(
            f"{file} is not a checkpoint of Priming's or of the paper's ImageNet code ({error!r})."
        ) from None
    table = read_recipe("b-160", RECIPES) | {"description": "The paper's settings", "model": architecture}
    recipe = validate(table, ImageRecipe)
    encoders = {e.label for name in STAGES[: STAGES.index(stage) + 1] for e in recipe.encoders(name)}
    config = {
        "task": "imagenet",
        "architecture": recipe.to_table()["model"],
        "classes": names.imagenet_classes() if count == 1000 else names.numbered(count),
        "weights": default,
        "stage": stage,
        "step": step,
        "data": {"fingerprint": None, "packaged": False},
        "init": None,
        "training_encoders": sorted(encoders),
        "recipe": recipe.to_table(),
    }
    return Snapshot(config, weights)


def _sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The files hold no reliable description of the network."""
    bottleneck, _, _, patch = weights["patch_embed.weight"].shape
    class_tokens, width = weights["class_tokens"].shape
    return {
        "resolution": patch * math.isqrt(weights["pos_embed"].shape[1] - class_tokens),
        "patch": patch,
        "width": width,
        "depth": sum(name.endswith(".attn_scale") for name in weights),
        "heads": width // len(weights["blocks.0.attn.q_norm.weight"]),
        "bottleneck": bottleneck,
        "class_tokens": class_tokens,
    }
