"""A batch of imagined episodes that advance one action at a time, for planners and policies."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from priming.core.errors import UserError
from priming.core.precision import autocast, store_in_bf16, wants_bf16
from priming.core.randomness import Draws, seeds
from priming.core.train.compiling import compiled

if TYPE_CHECKING:
    from priming.world.model import WorldModel

ENCODE_BATCH = 16


class Simulator:
    """`reset(frames)`, then `step(actions)` for as long as wanted. Memory does not grow with the steps.

    Args:
        precision: `"auto"` is bf16 where the hardware has it, `"bf16"` or `"fp32"`. By default, the recipe's.
        graph: on CUDA, record a step's kernels once for each batch size, and replay them.
        compile: also fuse them with `torch.compile`, which makes the first step slow.
    """

    def __init__(
        self, model: "WorldModel", precision: str | None = None, graph: bool = True, compile: bool = False
    ) -> None:
        precision = precision or model.config["recipe"]["precision"]
        if precision not in ("auto", "bf16", "fp32"):
            raise UserError(f'precision must be "auto", "bf16" or "fp32", not {precision!r}.')
        self.model, self.device = model, model.device
        self.bf16, self.graph = wants_bf16(precision, self.device), graph and self.device.type == "cuda"
        model.codec.prepare(self.device)
        self.generator, self.codec = model.generator, model.codec
        if self.bf16:
            self.generator = store_in_bf16(copy.deepcopy(self.generator)).to(
                memory_format=torch.channels_last
            )
            self.codec = store_in_bf16(copy.deepcopy(self.codec))
        self.networks: list[Callable[..., Tensor]] = [self.generator, self.codec.decode]
        if compile:
            self.networks = [compiled(network) for network in self.networks]
        self.calls: dict[tuple[int, int], Callable[..., Tensor]] = {}
        self.random = torch.Generator(self.device)
        self.history: Tensor | None = None
        """The latents of the last frames, `[batch, history, ...]`, oldest first."""

    @torch.no_grad()
    def reset(self, frames: Tensor | np.ndarray, actions: Any = None, seed: int = 0) -> None:
        """Start from `frames [batch, time, 3, height, width]`, and the `time - 1` actions between them.

        Frames are uint8 or in [0, 1], of any size. Channels may come last, and `time` may be left out. If
        they are fewer than the model's history, the first is repeated. Missing actions are `model.idle`.
        """
        model, length = self.model, self.model.history
        images = as_frames(frames)
        batch, time = images.shape[:2]
        past = model.idle.expand(batch, length - 1, -1)
        if actions is not None:
            past = torch.cat([past, self._checked(actions, batch, time - 1)], 1)[:, time - 1 :]
        images = images[:, -length:]
        parts = images.flatten(0, 1).split(ENCODE_BATCH)
        stored = torch.cat([model.codec.store(part.to(self.device)) for part in parts])
        latents = model.codec.latents(stored, Draws((seed,), range(len(stored)), self.device))
        if latents.shape[1:] != model.shape:
            raise UserError(f"The VAE gives {list(latents.shape[1:])}, and the network takes {model.shape}.")
        rows = (torch.arange(-length, 0) + images.shape[1]).clamp(min=0)
        self.history, self.actions = latents.unflatten(0, (batch, -1))[:, rows], past
        self.random.manual_seed(int(seeds(seed, "step").generate_state(1)[0]))
        if self.generator is not model.generator:  # The model may have been trained since.
            self.generator.load_state_dict(model.generator.state_dict())

    @torch.no_grad()
    def step(self, actions: Any, decode: bool = True) -> Tensor:
        """Take `actions [batch, columns]`, and return the next frames `[batch, 3, size, size]` in [0, 1].

        Without `decode`, their latents are returned, which saves most of the time that a step takes.
        """
        if self.history is None:
            raise UserError("Call reset(frames) before step(actions).")
        batch = len(self.history)
        recent = torch.cat([self.actions, self._checked(actions, batch)[:, None]], 1)
        noise = torch.randn(batch, *self.model.shape, device=self.device, generator=self.random)
        latents = self._call(0, noise.mul_(self.model.noise_std), self.history, recent)
        self.history, self.actions = torch.cat([self.history[:, 1:], latents[:, None]], 1), recent[:, 1:]
        return self._call(1, latents).clamp_(0, 1) if decode else latents

    def _call(self, which: int, *inputs: Tensor) -> Tensor:
        def run(x: Tensor, *condition: Tensor) -> Tensor:
            with autocast(self.device, self.bf16):
                return self.networks[which](x, *[condition] * bool(condition)).float()

        if not self.graph:
            return run(*inputs)
        key = (which, len(inputs[0]))
        if key not in self.calls:  # Each graph keeps its memory, so those of another batch size go.
            self.calls = {other: call for other, call in self.calls.items() if other[1] == key[1]}
            self.calls[key] = record(run, inputs)
        return self.calls[key](*inputs)

    def _checked(self, actions: Any, *leading: int) -> Tensor:
        values, shape = as_tensor(actions).float(), [*leading, self.model.convention.width]
        if list(values.shape) != shape:
            raise UserError(f"The actions must have the shape {shape}, not {list(values.shape)}.")
        if not values.isfinite().all():
            raise UserError("The actions must be finite.")
        return values.to(self.device)


def record(function: Callable[..., Tensor], examples: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    """`function` as a CUDA graph, for inputs shaped like `examples`."""
    inputs, graph = [x.clone() for x in examples], torch.cuda.CUDAGraph()
    with torch.cuda.device(inputs[0].device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # Compiling and the libraries' own set-up cannot be recorded.
                function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            output = function(*inputs)

    def replay(*values: Tensor) -> Tensor:
        for place, value in zip(inputs, values, strict=True):
            place.copy_(value)
        graph.replay()
        return output.clone()

    return replay


def as_tensor(values: Any) -> Tensor:
    """Arrays are copied, since a tensor cannot share one that is reversed or read-only."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def as_frames(frames: Any) -> Tensor:
    """`[batch, time, 3, height, width]`."""
    given = as_tensor(frames)
    images = given[:, None] if given.ndim == 4 else given
    if images.ndim != 5 or 3 not in (images.shape[2], images.shape[4]) or not images.numel():
        raise UserError(f"The frames must be [batch, time, 3, height, width], not {list(given.shape)}.")
    if images.dtype != torch.uint8 and not (
        images.is_floating_point() and images.min() >= -0.01 and images.max() <= 1.01
    ):
        raise UserError("The frames must be uint8, or floating point in [0, 1].")
    return images if images.shape[2] == 3 else images.movedim(4, 2)
