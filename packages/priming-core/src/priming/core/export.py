"""A model as a folder that is ready for the Hugging Face Hub."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import tomli_w
import torch
from torch.utils._pytree import tree_map

from priming.core.actions import task_of
from priming.core.console import say
from priming.core.errors import UserError
from priming.core.storage import write_text
from priming.core.task import Model, Task

PROGRAM = "generator.pt2"


def export(
    kind: type[Task], source: Path, out: Path, data: Path | None, num: int | None, score: bool, program: bool
) -> None:
    """Nothing appears in `out` until all of it has been written."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Nothing was changed. Use another --out.")
    snapshot, model, scores = kind.model_type.snapshot(source), kind.model_type.load(source), None
    model.config = snapshot.config  # A run that is still going may have saved between the two readings.
    model.generator.load_state_dict(snapshot.weights[model.weights])
    if score:
        try:
            task = task_of(kind, source, model.config, data, [f"evaluate.num={num}"] * bool(num))
            scores = task.scorer(model).score_model(model.to(task.device), [0])
        except UserError as error:
            raise UserError(f"{error}\nTo export without scores, add --no-score.") from None
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".export-") as temporary:
        snapshot.save(folder := Path(temporary, "model"))
        write_text(folder / "README.md", model_card(model, scores))
        if program:
            torch.export.save(_without_sources(trace(model.cpu())), folder / PROGRAM)
        for file in folder.iterdir():
            file.replace(out / file.name)
    say(f"Wrote {out}. To publish it: hf upload OWNER/NAME FOLDER")


def trace(model: Model) -> torch.export.ExportedProgram:
    """`generator(x, condition)` for any batch size, as a program that runs without Priming."""
    inputs = (torch.zeros(2, *model.shape), model.blank_condition(2))
    batch = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    return torch.export.export(model.generator, inputs, dynamic_shapes=batch)


def _without_sources(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Each operation notes the file that it came from, which would name the user's folders."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def model_card(model: Model, scores: dict[str, Any] | None) -> str:
    """It names no folder or data set of the user's, and text from the model stands only in code blocks."""
    config, size = model.config, sum(p.numel() for p in model.generator.parameters())
    state = {key: config[key] for key in ("stage", "step", "weights")}
    parts = [
        f"---\nlibrary_name: priming\ntags: [one-step-generator, {model.task}]\n---",
        f"# A one-step generator for `priming {model.task}`",
        f"It has {size:,} parameters. With Priming and that task installed, and this model's id or folder:",
        _block("bash", f"priming {model.task} sample MODEL"),
        _block("toml", tomli_w.dumps(state)),
        "## Scores",
    ]
    if scores:
        facts = {
            "metrics": {name: float(f"{value:.4g}") for name, value in scores["metrics"].items()},
            "samples": scores["num_samples"],
            "encoders": [judge["encoder"]["name"] for judge in scores["judges"]],
            "reference": {key: scores["reference"][key] for key in ("split", "num_samples")},
        }
        parts += ["`fd` is a Fréchet distance in the first of these encoders, and is not FID."]
        parts += [_block("json", json.dumps(facts, indent=2))]
    else:
        parts += ["It was not scored."]
    return "\n\n".join([*parts, "## Recipe", _block("toml", tomli_w.dumps(config["recipe"]))]) + "\n"


def _block(language: str, text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
