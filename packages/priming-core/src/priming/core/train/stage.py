"""What the two stages have in common: the generator under DDP, and passes that fit the memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from priming.core import distributed
from priming.core.data.dataset import Batch, map_condition
from priming.core.features.encoders import EncoderSettings
from priming.core.precision import autocast, wants_bf16
from priming.core.randomness import Draws
from priming.core.task import Model, Task
from priming.core.train.compiling import compile_blocks, compiles
from priming.core.train.memory import activation_bytes, free_memory, samples_that_fit

Charge = Callable[[float, Callable[[], object]], None]
"""Runs some work once, and counts its cost that many times."""


class Stage(ABC):
    """Turns a step's number into gradients on the generator. The loop does everything else.

    Each process takes some rows (samples or groups) of the global batch, and weights what it computes by
    `weight(rows)`, so DDP's mean over processes is the mean over the batch however the rows are shared out.
    """

    name: ClassVar[str]

    def __init__(self, task: Task, model: Model, batch: int) -> None:
        self.task, self.recipe, self.dataset, self.model = task, task.recipe, task.dataset, model
        self.settings = self.recipe.stage(self.name)
        self.device = model.device
        self.bf16 = wants_bf16(self.recipe.precision, self.device)
        self.batch, self.rows = batch, distributed.share(batch)
        self.micro_batch = self.settings.micro_batch or 1
        self.compiles = compiles(self.recipe.compile, self.device, self.settings.steps)
        self.free_memory: Callable[[], int] = partial(free_memory, self.device)
        self.network: nn.Module = model.generator
        model.codec.prepare(self.device)

    @abstractmethod
    def fetch(self, step: int) -> Any:
        """Read what this process needs for a step. It runs ahead of time, in another thread."""

    @abstractmethod
    def accumulate(self, fetched: Any, step: int) -> dict[str, Tensor]:
        """Leave the step's gradient on the generator. Returns `loss` and other figures, times `weight`."""

    @abstractmethod
    def probe(self, samples: int) -> object:
        """Run a forward pass like training's, to measure its memory."""

    def networks(self) -> dict[str, nn.Module]:
        """Everything that an update runs, by name."""
        children = dict(self.model.named_children())
        return dict(children.pop("codec").named_children()) | children

    def held_bytes(self) -> int:
        """What an update holds besides activations: a gradient, DDP's copy of it, and two moments."""
        return 4 * sum(p.nbytes for p in self.model.generator.parameters())

    def start(self, state: dict[str, Any] | None) -> None:
        """Get ready for the first update, or for going on from what `state()` returned."""
        self.choose_micro_batch()
        self.set_up(state)  # Before compiling, as its passes have shapes of their own.
        if self.compiles:
            self.compile()
        if distributed.world_size() > 1:
            self.network = DistributedDataParallel(self.network, broadcast_buffers=False)

    def set_up(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Do the work that comes once, before the updates."""

    @abstractmethod
    def rehearse(self, charge: Charge) -> None:
        """Stand in for `set_up` on the meta device, and cut `rows` to the fewest that show the cost."""

    def typical(self, phase: range) -> dict[int, float]:
        """Updates that, run in order, show a phase's cost, and the share of it that each stands for."""
        return {phase.start: 1}

    def state(self) -> dict[str, Any]:
        """What resuming needs besides weights and optimiser. Later updates leave the result unchanged."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go back to what `state()` returned."""

    def choose_micro_batch(self) -> None:
        """All processes take the same, so that their collectives come in one order."""
        if self.settings.micro_batch is None:
            fits = samples_that_fit(self.sample_bytes, self.free_memory() - self.held_bytes(), self.device)
            self.micro_batch = distributed.least(fits, self.device)

    @cached_property
    def sample_bytes(self) -> int:
        with self.autocast():
            return activation_bytes(self.probe)

    def compile(self) -> None:
        compile_blocks(self.model.generator)

    def draws(self, step: int, rows: range | None = None) -> Draws:
        return Draws((self.recipe.seed, self.name, step), rows or self.rows, self.device)

    def weight(self, rows: int) -> float:
        return rows * distributed.world_size() / self.batch

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.bf16)

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        """Around a forward and backward pass. Processes exchange gradients only in the last of an update."""
        network = self.network
        with (
            network.no_sync() if isinstance(network, DistributedDataParallel) and not last else nullcontext()
        ):
            yield

    def pinned(self, batch: Batch) -> Batch:
        """In memory that a GPU can copy from while it computes."""
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # A new thread would otherwise use the first GPU.
            return batch._replace(data=batch.data.pin_memory())

    def on_device(self, batch: Batch) -> Batch:
        condition = map_condition(lambda x: x.to(self.device), batch.condition)
        return Batch(batch.data.to(self.device, non_blocking=True), condition)


def named(settings: Iterable[EncoderSettings], encoders: Iterable[nn.Module]) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for index, (each, encoder) in enumerate(zip(settings, encoders, strict=True)):
        found[f"{each.name} ({index})" if each.name in found else each.name] = encoder
    return found


def add_stats(sums: dict[str, Tensor], loss: Tensor, stats: dict[str, Tensor], weight: float) -> None:
    for name, value in {"loss": loss.detach(), **stats}.items():
        sums[name] = sums.get(name, 0) + weight * value.float()
