"""A run's folder: whose it is, and its checkpoints."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from priming.core.console import warn
from priming.core.errors import UserError
from priming.core.recipe import STAGES, Recipe
from priming.core.recipe_files import flatten, validate
from priming.core.storage import DamagedFile, load_tree, remove_partial, save_tree, write_text

CHECKPOINT = re.compile(r"(pretrain|posttrain)-(\d+)\.safetensors")
HEADER = "# A Priming run, with every setting resolved. `--recipe` accepts this file.\n"
OUTPUTS = ("recipe.toml", "metrics.jsonl", "scores.jsonl", "progress.png", "checkpoints", "samples")
MODEL_FILES = ("model", "model.safetensors", "config.json")


def is_run_recipe(file: Path) -> bool:
    """Whether a run wrote this file, and not a user who happened to choose its name."""
    return file.is_file() and file.read_bytes().startswith(HEADER.rstrip().encode())


def run_around(path: Path) -> Path:
    """Where the run folder of a model folder or a checkpoint would be."""
    folder = path.parent if path.is_file() else path
    return folder.parent if folder.name in ("model", "checkpoints") else folder


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: set[Path] = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The system frees the lock of a job that is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. --out must be a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another job is training in {self.path}. Stop it, or use another --out."
            ) from None
        with lock:
            yield

    def checkpoints(self) -> dict[tuple[int, int], Path]:
        """By (the stage's number, step), oldest first."""
        matches = {path: CHECKPOINT.fullmatch(path.name) for path in self.path.glob("checkpoints/*")}
        return dict(sorted(((STAGES.index(m[1]), int(m[2])), path) for path, m in matches.items() if m))

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, and its content. `None` means that a run can start here."""
        damaged = []
        for path in reversed(self.checkpoints().values()):
            try:
                tree = load_tree(path)
                if not isinstance(tree, dict) or "config" not in tree:
                    raise DamagedFile(f"{path} is not a Priming checkpoint.")
            except DamagedFile as error:
                damaged.append(str(error))
                self._damaged.add(path)
                continue
            for message in damaged:
                warn(f"{message} An older checkpoint is used.")
            return path, tree
        if damaged:
            raise UserError(
                f"{damaged[0]} No other checkpoint of this run is whole, so it cannot resume. "
                "Restore the file, or start again with another --out."
            )
        self._check_unused()
        return None

    def check_same_run(self, config: dict[str, Any], stored: dict[str, Any], recipe: Recipe) -> None:
        """Refuse unless a run with `config` and `recipe` would have made the checkpoint `stored`."""
        stage, step = stored["stage"], stored["step"]
        if stored["task"] != config["task"]:
            raise self._different(f"it is of the task {stored['task']}")
        # Through the schema, so that a setting newer than the checkpoint counts with its default.
        old = flatten(validate(stored["recipe"], type(recipe)).to_table())
        new = flatten(config["recipe"])
        free = (*recipe.free_settings, *STAGES[STAGES.index(stage) + 1 :])
        changes = [
            f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key) and not any(f"{key}.".startswith(f"{name}.") for name in free)
        ]
        alike = stored["data"] == config["data"] and config["init"] in (None, stored["init"])
        if stored["data"] != config["data"]:
            changes.insert(0, "its data differs (other samples or classes, or changed files)")
        if config["init"] not in (None, stored["init"]):
            changes.insert(0, "it did not start from this --init")
        if stage == "posttrain" and old["pretrain.steps"] != new["pretrain.steps"]:
            changes.append(f"its second stage began after pretrain.steps = {old['pretrain.steps']}")
        elif step > recipe.stage(stage).steps:
            changes.append(f"it is at update {step}, past {stage}.steps = {recipe.stage(stage).steps}")
        if changes:
            raise self._different("; ".join(changes[:4]) + (", and more" if len(changes) > 4 else ""), alike)

    def write_recipe(self, recipe: Recipe) -> None:
        """A job's first write, once the folder is known to be its own. It clears up after a killed one."""
        for name in ("checkpoints", "model", "samples"):
            remove_partial(self.path / name)
        write_text(self.path / "recipe.toml", HEADER + tomli_w.dumps(recipe.to_table()))

    def save(self, stage: str, step: int, tree: dict[str, Any]) -> None:
        """Write a checkpoint. The one before it, stage 1's last, and those that `tree["kept"]` names stay."""
        path = self.path / "checkpoints" / f"{stage}-{step:08d}.safetensors"
        save_tree(path, tree)
        self._damaged.discard(path)
        earlier = {at: file for at, file in self.checkpoints().items() if at < (STAGES.index(stage), step)}
        whole = [at for at, file in earlier.items() if file not in self._damaged]
        kept = {max(whole, default=None), max((at for at in whole if at[0] == 0), default=None)}
        for at, file in earlier.items():
            if at not in kept and [STAGES[at[0]], at[1]] not in tree["kept"]:
                file.unlink()

    def _check_unused(self) -> None:
        """A start that ended before its first checkpoint holds nothing to lose. Anything else does."""
        for name in MODEL_FILES + (() if is_run_recipe(self.path / "recipe.toml") else OUTPUTS):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} already has {name}, and no checkpoint to resume from. "
                    "Nothing was changed. Use another --out."
                )

    def _different(self, reason: str, only_settings: bool = False) -> UserError:
        resume = f"To go on with that run, give --recipe {self.path / 'recipe.toml'}. " * only_settings
        return UserError(
            f"{self.path} holds a different run: {reason}.\nNothing was changed. {resume}Use another --out, "
            f"with --init {self.path} to start from that run's weights if the model and classes are the same."
        )
