"""A trained generator at rest: its weights and a description, as a model folder or in a checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from priming.core.errors import UserError
from priming.core.recipe import Weights
from priming.core.storage import (
    FORMAT_VERSION,
    DamagedFile,
    check_version,
    is_ours,
    load_tensors,
    load_tree,
    save_tensors,
    write_text,
)

WEIGHTS = get_args(Weights)


def is_foreign(path: Path) -> bool:
    """Whether this is a file of weights that other code wrote."""
    if not path.is_file() or path.name in ("model.safetensors", "config.json"):
        return False
    return (
        not is_ours(path)
        if path.suffix == ".safetensors"
        else path.suffix in (".pth", ".pt", ".ckpt", ".bin")
    )


@dataclass
class Snapshot:
    """`config` is what `config.json` holds (`docs/formats.md`); `weights` has `ema`, `online` or both."""

    config: dict[str, Any]
    weights: dict[str, dict[str, Tensor]]

    def save(self, folder: Path) -> None:
        """`model.safetensors` gets the default weights. The others are in a file named for them."""
        for which, tensors in self.weights.items():
            name = "model" if which == self.config["weights"] else which
            save_tensors(folder / f"{name}.safetensors", tensors, {"weights": which})
        config = {"format_version": FORMAT_VERSION, **self.config}
        write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
        (folder / f"{self.config['weights']}.safetensors").unlink(missing_ok=True)

    @classmethod
    def load(cls, source: str | Path, task: str, weights: str | None = None) -> "Snapshot":
        """Read a run folder, a model folder or a checkpoint, with only the `weights` asked for if any."""
        _check_name(weights)
        path = Path(source).expanduser()
        if path.name in ("model.safetensors", "config.json"):
            path = path.parent
        snapshot = cls._from_checkpoint(path) if path.is_file() else cls._from_folder(path, weights)
        if (found := snapshot.config["task"]) != task:
            raise UserError(f"{source} is a model of the task {found}. Use `priming {found}` for it.")
        return snapshot

    def offering(self, weights: str | None) -> "Snapshot":
        _check_name(weights)
        if weights and weights not in self.weights:
            raise UserError(f"This model has no {weights} weights.")
        return self

    @classmethod
    def _from_checkpoint(cls, path: Path) -> "Snapshot":
        tree = load_tree(path)
        if not isinstance(tree, dict) or "config" not in tree:
            raise UserError(f"{path} is not a Priming checkpoint. Give a run folder or a model folder.")
        return cls(tree["config"], {which: tree[which] for which in WEIGHTS})

    @classmethod
    def _from_folder(cls, path: Path, weights: str | None) -> "Snapshot":
        folder = path / "model" if (path / "model").is_dir() else path
        description = folder / "config.json"
        if not description.is_file():
            raise UserError(
                f"There is no model at {path}. Give a run folder that has reached its first checkpoint, "
                "its model/ folder, or a file from its checkpoints/."
            )
        try:
            config = json.loads(description.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise DamagedFile(f"{description} is damaged ({error}).") from None
        if not isinstance(config, dict) or not {"format_version", "task", "weights"} <= config.keys():
            raise UserError(f"{description} does not describe a Priming model.")
        check_version(config.pop("format_version"), description)
        found = {}
        for which in [weights] if weights else WEIGHTS:
            file = folder / f"{'model' if which == config['weights'] else which}.safetensors"
            if file.is_file():
                found[which] = load_tensors(file)[0]
            elif which in (weights, config["weights"]):
                raise UserError(f"{file} is missing, so this model has no {which} weights.")
        return cls(config, found)


def _check_name(weights: str | None) -> None:
    if weights not in (None, *WEIGHTS):
        raise UserError(f'weights must be "ema" or "online", not {weights!r}.')
