"""The checkpoints of the paper's authors, and the flow models of MiniT2I."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from priming.core.downloads import locate_model
from priming.core.errors import UserError
from priming.core.recipe_files import read_recipe, validate
from priming.core.snapshot import Snapshot
from priming.core.storage import load_foreign, renamed
from priming.t2i.cli import RECIPES
from priming.t2i.recipe import TextRecipe
from priming.t2i.text import FLAN

FLOW_WEIGHTS = "diffusion_pytorch_model.safetensors"
RENAMES = {
    r"^(module\.|_orig_mod\.|model\.|net\.)+": "",
    # From MiniT2I's names to the authors',
    r"_embedder\.": "_embed.",
    r"^txt_preamble_blocks": "txt_blocks",
    r"^double_blocks": "blocks",
    r"attn_proj": "proj",
    r"^final_layer\.norm_final": "final_norm",
    r"^final_layer\.linear": "final",
    # and from those to ours.
    r"^img_embed\.proj1": "patch_embed",
    r"^img_embed\.proj2": "patch_widen",
    r"^(blocks\.\d+\.(img|txt))_": r"\1.",
    r"^(txt_blocks\.\d+\.)(?![qk]_norm)": r"\1txt.",
}
CONFIG_RENAMES = {
    "txt_input_size": "t5_hidden_size",
    "txt_preamble_depth": "text_preamble_depth",
    "llm": "t5_name",
}
SIZES = {
    "resolution": "image_size",
    "patch": "patch_size",
    "width": "hidden_size",
    "depth": "depth_double",
    "heads": "num_heads",
    "text_depth": "text_preamble_depth",
    "mlp_ratio": "mlp_ratio",
    "bottleneck": "pca_channels",
}
FLOW_STEPS = 100


def locate_flow_model(source: str | Path) -> Path | None:
    """The weights of a MiniT2I model that is given by its folder, or by that file here or on the hub."""
    path = Path(source).expanduser()
    if path.name == FLOW_WEIGHTS:
        locate_model(path.with_name("config.json"))
        return locate_model(path)
    return next((f for f in (path / FLOW_WEIGHTS, path / "transformer" / FLOW_WEIGHTS) if f.is_file()), None)


def live_tensors(tensors: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    """Under our names, and without those that cannot reach the output."""
    dead = rf"(t_embed|pooled_embed|blocks\.{depth - 1}\.txt\.(proj|norm2|mlp))\."
    return {name: x for name, x in renamed(tensors, RENAMES).items() if not re.match(dead, name)}


def architecture_of(config: dict[str, Any]) -> dict[str, Any]:
    """From either kind of released description."""
    config = {CONFIG_RENAMES.get(key, key): value for key, value in config.items()}
    name = config["t5_name"]
    name = next((known for known in FLAN if Path(known).name == Path(name).name), name)  # A trainer's copy.
    text = {"name": name, "length": config["prompt_length"], "width": config["t5_hidden_size"]}
    return {ours: config[theirs] for ours, theirs in SIZES.items()} | {"text": text}


def read_checkpoint(file: Path) -> Snapshot:
    """A training checkpoint of the authors', or MiniT2I's weights with their `config.json` beside them."""
    stored, is_flow = load_foreign(file), file.suffix == ".safetensors"
    try:
        if is_flow:
            stored = {"model": stored, "config": json.loads(file.with_name("config.json").read_bytes())}
        theirs, step = stored["config"], int(stored.get("step", 0))
        other = theirs.get("compat_checkpoint_arch") or theirs.get("model_variant") == "mean_flow"
        architecture = architecture_of(theirs)
        found = {"online": stored["model"], "ema": stored.get("ema")}
        weights = {which: live_tensors(x, architecture["depth"]) for which, x in found.items() if x}
    except (LookupError, TypeError, AttributeError, ValueError, OSError) as error:
        raise UserError(
            f"{file} is not a checkpoint of Priming's, of the paper's text-to-image code, or of MiniT2I with "
            f"its config.json beside it ({error!r})."
        ) from None
    if other:
        raise UserError(
            f"{file} is of another network (compat_checkpoint_arch or mean_flow), and not MM-JiT."
        )
    table = read_recipe("b-lognormal", RECIPES) | {
        "description": "The paper's settings",
        "model": architecture,
    }
    recipe = validate(table | {"noise_std": theirs.get("noise_scale", 2)}, TextRecipe)
    config = {
        "task": "t2i",
        "architecture": recipe.to_table()["model"],
        "weights": "online",
        "stage": "pretrain" if is_flow else "posttrain",
        "step": step,
        "data": {"fingerprint": None, "packaged": False},
        "init": None,
        # The authors' files do not state their stage, so these may have been used.
        "training_encoders": [] if is_flow else sorted(e.label for e in recipe.posttrain.encoders),
        "recipe": recipe.to_table(),
    }
    if is_flow:
        config["flow"] = {"steps": FLOW_STEPS, "guidance": 6.0 if recipe.model.width > 768 else 2.5}
    return Snapshot(config, weights)
