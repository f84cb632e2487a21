"""A trained world model: frames and actions in, the next frames out."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from priming.core.data.dataset import Condition
from priming.core.downloads import locate_model
from priming.core.errors import UserError
from priming.core.recipe_files import validate
from priming.core.snapshot import Snapshot, is_foreign
from priming.core.task import Model
from priming.world.codec import FrameCodec, build_codec
from priming.world.conventions import Convention
from priming.world.simulator import Simulator, as_frames, as_tensor
from priming.world.unet import Architecture, UNet
from priming.world.vae import VaeSettings


class WorldModel(Model):
    """`generator(x, (history, actions))` on latents; `reset`, `step` and `sample` on frames."""

    task = "world"
    generator: UNet
    codec: FrameCodec

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        architecture = validate(config["architecture"], Architecture)
        self.convention = validate(config["actions"], Convention)
        self.shape, self.history = tuple(config["latent_shape"]), architecture.history
        self.noise_std: float = config["recipe"]["noise_std"]
        self.generator = UNet(architecture, self.shape, self.convention.width, config["action_statistics"])
        self.codec = build_codec(architecture.resolution, architecture.vae)
        self._simulator: Simulator | None = None

    @classmethod
    def convert(cls, file: Path, guidance: float | None = None) -> Snapshot:
        from priming.world.released import read_checkpoint

        return read_checkpoint(file, guidance)

    @classmethod
    def load(
        cls,
        source: str | Path,
        weights: str | None = None,
        device: str | torch.device | None = None,
        guidance: float | None = None,
    ) -> Self:
        if guidance is None:
            return super().load(source, weights, device)
        if not is_foreign(path := locate_model(source)) or not math.isfinite(guidance):
            raise UserError(
                "guidance is a finite scale for DriftWorld's checkpoints. Other models have none."
            )
        model = super().load(path, weights, device)
        guided = cls.convert(path, guidance)
        model.config = guided.config
        model.generator.load_state_dict(guided.weights[model.weights])
        return model

    def use_vae(self, name: str | Path, subfolder: str = "") -> None:
        """Take the VAE from another place than the model names, such as a copy on an offline machine."""
        self.codec = build_codec(self.codec.resolution, VaeSettings(name=str(name), subfolder=subfolder))
        self._simulator = None

    def embed(self, condition: Condition) -> Condition:
        history, actions = condition
        return self.codec.encode(history), actions

    def blank_condition(self, rows: int) -> Condition:
        leading = (rows, self.history)
        return torch.zeros(*leading, *self.shape), torch.zeros(*leading, self.convention.width)

    @property
    def idle(self) -> Tensor:
        """What stands in for an action that is not known: the training data's mean if kept, or zeros."""
        statistics = self.generator.action_statistics
        return torch.zeros(self.convention.width, device=self.device) if statistics is None else statistics[0]

    def simulator(self, precision: str | None = None, graph: bool = True, compile: bool = False) -> Simulator:
        """A `reset` and `step` with a state of their own; see `Simulator`."""
        return Simulator(self, precision, graph, compile)

    def reset(self, frames: Tensor | np.ndarray, actions: Any = None, seed: int = 0) -> None:
        """See `Simulator.reset`."""
        if self._simulator is None or self._simulator.device != self.device:
            self._simulator = self.simulator()
        self._simulator.reset(frames, actions, seed)

    def step(self, actions: Any, decode: bool = True) -> Tensor:
        """See `Simulator.step`."""
        if self._simulator is None or self._simulator.device != self.device:
            raise UserError("Call reset(frames) before step(actions).")
        return self._simulator.step(actions, decode)

    def sample(self, frames: Tensor | np.ndarray, actions: Any, seed: int = 0) -> Tensor:
        """The frames that follow `frames [batch, time, 3, height, width]`: `[batch, new, 3, size, size]`.

        `actions` is `[batch, time - 1 + new, columns]`. Action t takes frame t to frame t + 1.
        """
        frames, actions = as_frames(frames), as_tensor(actions)
        past = frames.shape[1] - 1
        if actions.ndim != 3 or actions.shape[1] <= past:
            raise UserError(
                f"The actions must be [batch, time, columns], with one for each of the {past + 1} frames and "
                f"any more to go on with, not {list(actions.shape)}."
            )
        simulator = self.simulator(graph=False)
        simulator.reset(frames, actions[:, :past], seed)
        return torch.stack([simulator.step(action) for action in actions[:, past:].unbind(1)], 1)
