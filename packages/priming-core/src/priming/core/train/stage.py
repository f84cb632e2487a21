"""What the two stages have in common: the generator under DDP, and passes that fit the memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from priming.core import distributed
from priming.core.data.dataset import Batch, map_condition
from priming.core.precision import autocast, wants_bf16
from priming.core.randomness import Draws
from priming.core.task import Model, Task
from priming.core.train.compiling import compiles
from priming.core.train.memory import samples_that_fit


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
        self.network: nn.Module = model.generator

    @abstractmethod
    def fetch(self, step: int) -> Any:
        """Read what this process needs for a step. It runs ahead of time, in another thread."""

    @abstractmethod
    def accumulate(self, fetched: Any, step: int) -> dict[str, Tensor]:
        """Leave the step's gradient on the generator. Returns `loss` and other figures, times `weight`."""

    @abstractmethod
    def probe(self, samples: int) -> object:
        """Run a forward pass like training's, to measure its memory."""

    def start(self, state: dict[str, Any] | None) -> None:
        """Get ready for the first update, or for going on from what `state()` returned."""
        self.prepare()

    def state(self) -> dict[str, Any]:
        """What resuming needs besides weights and optimiser. Later updates leave the result unchanged."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go back to what `state()` returned."""

    def prepare(self, reserved: int = 0) -> None:
        """Wrap the generator, and choose the micro-batch that leaves `reserved` bytes free.

        All processes take the same, so that their collectives come in one order.
        """
        if self.settings.micro_batch is None:
            # A gradient, DDP's copy of it, and two moments.
            reserved += 4 * sum(p.nbytes for p in self.model.generator.parameters())
            with self.autocast():
                fits = samples_that_fit(self.probe, self.device, reserved)
            self.micro_batch = distributed.least(fits, self.device)
        if self.compiles:
            self.network = torch.compile(self.network)  # type: ignore[assignment]
        if distributed.world_size() > 1:
            self.network = DistributedDataParallel(self.network, broadcast_buffers=False)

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


def add_stats(sums: dict[str, Tensor], loss: Tensor, stats: dict[str, Tensor], weight: float) -> None:
    for name, value in {"loss": loss.detach(), **stats}.items():
        sums[name] = sums.get(name, 0) + weight * value.float()
