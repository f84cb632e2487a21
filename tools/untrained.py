"""What the benchmarks share: any recipe on random weights and packaged data, with no download."""

import json
import os
import pkgutil
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from priming.core import actions
from priming.core.recipe_files import validate
from priming.core.task import Model, Task
from priming.core.train.loop import describe

TASKS = {"imagenet": "ImageTask", "t2i": "TextTask", "world": "WorldTask"}
GIB = 2**30
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder that also takes the caches, which would be of no use later."""
    from huggingface_hub.constants import HF_HOME

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=folder)
        yield Path(folder)


def open_task(name: str, recipe: str, assignments: list[str], folder: Path, trained: bool = False) -> Task:
    """Its frozen networks have random weights unless they are to be `trained` ones."""
    kind = pkgutil.resolve_name(f"priming.{name}.task:{TASKS[name]}")
    recipes = pkgutil.resolve_name(f"priming.{name}.cli:RECIPES")
    task = actions.read_task(kind, recipes, recipe, None, ["data.packaged=true", *assignments])
    if trained:
        return task
    table = _without_weights(task.recipe.to_table())
    if name == "t2i":
        table["model"]["text"] |= _random_text_encoder(task.recipe.model.text, folder / "text")
    return kind(validate(table, kind.recipe_type))


def random_model(task: Task) -> Model:
    torch.manual_seed(0)
    model = task.model_type(describe(task))
    for weight in model.generator.parameters():
        if not weight.any():  # Or all samples would be alike, which is easy to solve and hides errors.
            torch.nn.init.normal_(weight, std=0.02)
    return model.to(task.device)


def now() -> int:
    """In nanoseconds, once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter_ns()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return (now() - start) / 1e9


def peak_gib(device: torch.device) -> float:
    """A GPU's since the last call, and a CPU's since the process began."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT / GIB
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / GIB


def report(device: torch.device, **figures: Any) -> None:
    on_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps({"device": hardware, "torch": torch.__version__, **figures}), flush=True)


def _without_weights(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: key != "pretrained" and _without_weights(item) for key, item in value.items()}
    return [_without_weights(item) for item in value] if isinstance(value, list) else value


def _random_text_encoder(settings: Any, folder: Path) -> dict[str, Any]:
    """A T5 of the recipe's size that reads bytes."""
    from transformers import ByT5Tokenizer

    from priming.t2i.text import BYTES, outline

    if settings.name == BYTES:
        return {}
    outline(settings.name).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return {"name": str(folder), "width": settings.features}
