"""Copies of a run's figures for TensorBoard and Weights & Biases."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from priming.core.errors import UserError
from priming.core.recipe import Recipe
from priming.core.recipe_files import without_paths
from priming.core.storage import write_text

Log = Callable[[str, int, dict[str, float]], None]
"""Takes the stage, the update and its figures."""


def check_installed(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if not find_spec(name):
            raise UserError(f"trackers names {name}, which is not installed. Run: pip install {name}")


@contextmanager
def dashboards(recipe: Recipe, folder: Path) -> Iterator[list[Log]]:
    with ExitStack() as stack:
        yield [stack.enter_context(KINDS[name](recipe, folder)) for name in dict.fromkeys(recipe.trackers)]


@contextmanager
def _tensorboard(recipe: Recipe, folder: Path) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(stage: str, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            writer.add_scalar(f"{stage}/{name}", value, step)

    with SummaryWriter(str(folder / "tensorboard")) as writer:
        yield log


@contextmanager
def _wandb(recipe: Recipe, folder: Path) -> Iterator[Log]:
    """One run for each folder. The project, the entity and the mode come from W&B's own variables."""
    import wandb

    def log(stage: str, step: int, figures: dict[str, float]) -> None:
        run.log({f"{stage}/{name}": value for name, value in {"step": step, **figures}.items()})

    if not (key := folder / "wandb" / "id").exists():
        write_text(key, secrets.token_hex(8))
    config, name = without_paths(recipe.to_table()), folder.resolve().name
    try:
        run = wandb.init(dir=folder, id=key.read_text(), name=name, resume="allow", config=config)
    except wandb.Error as error:
        raise UserError(f"W&B cannot start: {error}") from None
    with run:
        for stage in ("pretrain", "posttrain"):  # Each counts its updates from 1.
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        yield log


KINDS = {"tensorboard": _tensorboard, "wandb": _wandb}
