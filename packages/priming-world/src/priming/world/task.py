"""The parts of a world model's run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priming.core.errors import UserError
from priming.core.evaluation.judges import Metric
from priming.core.local_folders import LOCAL
from priming.core.pictures import save_grid
from priming.core.task import Need, Task
from priming.core.train.flops import flop_counter
from priming.world import conventions
from priming.world.cache import Clip, FrameCache, digest
from priming.world.codec import FrameCodec, build_codec
from priming.world.conventions import Convention
from priming.world.data import Windows, of_one_width, usable_clips
from priming.world.episodes import folder, pusher
from priming.world.episodes.source import NPZ, RT1_FIELDS, Damaged, Episode, Source
from priming.world.judges import I3D
from priming.world.model import WorldModel
from priming.world.recipe import WorldRecipe
from priming.world.rollout import Rollouts
from priming.world.vae import META

PREVIEW_EPISODES = 4
SURVEYED = 32
"""Episodes whose actions are read for an outline."""
OF_ROLLOUTS = Metric([], absent="SSIM, PSNR, LPIPS and FVD are given by `priming world evaluate` alone.")


class Listing(NamedTuple):
    """The episodes that there are. `root` is their folder, if they are not the packaged ones."""

    root: Path | None
    source: Source
    split: folder.Split

    @property
    def name(self) -> str:
        camera = f", camera {self.source.camera}" if self.source.camera else ""
        return f"{self.root or 'the pusher scene'}{camera}"

    @property
    def mark(self) -> str | None:
        """Hashes of one training episode's name and actions. They identify the data even as it grows."""
        return next(filter(None, map(_mark, self.split.train)), None)

    def has(self, mark: str | None) -> bool:
        named = (e for e in self.split.train + self.split.held_out if str(mark).startswith(digest(e.name)))
        return mark in map(_mark, named)


def _mark(episode: Episode) -> str | None:
    with suppress(Damaged):
        return digest(episode.name) + digest(episode.open().actions.tobytes())
    return None


class WorldTask(Task[WorldRecipe, Windows, WorldModel]):
    recipe_type = WorldRecipe
    model_type = WorldModel

    @cached_property
    def listing(self) -> Listing:
        data = self.recipe.data
        if path := self.data_path():
            root, source = folder.open_folder(path, data.camera)
            return Listing(root, source, folder.split(source, data.held_out))
        source = pusher.open_source(data.episodes, max(data.frames // data.episodes, 1), self.resolution)
        return Listing(None, source, folder.split(source, data.held_out))

    def new_codec(self) -> FrameCodec:
        return build_codec(self.resolution, self.recipe.model.vae)

    def open_dataset(self, held_out: bool) -> Windows:
        """Data that is a single episode has nothing to hold out."""
        split = self.listing.split
        if held_out and split.held_out:
            return self._windows(split.held_out, held_out=True)
        if not split.train:
            raise UserError(
                f"{self.listing.name} has only validation or test episodes, and those never train."
            )
        return self._windows(split.train, held_out=False)

    def _windows(self, episodes: list[Episode], held_out: bool, limit: int | None = None) -> Windows:
        (root, source, _), data, history = self.listing, self.recipe.data, self.recipe.model.history
        self._survey(episodes)  # Actions of another convention show before hours of encoding.
        name, codec = self.listing.name + " (held out)" * held_out, self.new_codec()
        whose = (root.resolve(), source.camera) if root else data.frames // data.episodes
        cache = FrameCache(data.cache, whose, codec, self.device)
        clips = usable_clips(cache, episodes, history, data.workers, name, limit)
        codec._modules.clear()  # Training has no use for the encoder's memory.
        return Windows(name, clips, cache.read, history, data.actions, source.origin, held_out)

    def check_drives(self, model: WorldModel) -> None:
        """Refuse episodes or a VAE that do not suit a model, before anything is decoded."""
        split = self.listing.split
        if surveyed := self._survey(split.held_out or split.train):
            model.convention.require(surveyed[0], self.listing.name)
        if (shape := self.new_codec().stored_shape()[-3:]) != model.shape:
            raise UserError(f"The VAE gives latents of {list(shape)}, and the network takes {model.shape}.")

    def held_out_for(self, model: WorldModel, limit: int | None) -> Windows:
        """Episodes to drive a model with. Unsplit data that is not its own is used whole."""
        self.check_drives(model)
        _, source, (train, held_out, carved) = listing = self.listing
        whole = carved and not listing.has(model.config["listing"]) and source.origin != RT1_FIELDS
        if whole or not held_out:
            windows = self._windows(held_out + train, False, limit)
        else:
            windows = self._windows(held_out, True, limit)
        model.convention.require(windows.convention, listing.name)
        if (known := model.generator.action_statistics) is not None:
            conventions.check_scale(known.cpu().numpy(), windows.actions, listing.name)
        return windows

    def outline(self) -> Windows:
        data, history, codec = self.recipe.data, self.recipe.model.history, self.new_codec()
        if data.path or data.packaged:
            name, count = self.listing.name, len(self.listing.split.train)
            convention, length = self._survey(self.listing.split.train) or (None, 0)
            if convention is None:
                return self.dataset  # Reading them all says what is wrong.
            width = convention.width
        else:
            name, count = f"{data.episodes:,} episodes", data.episodes
            length, width = data.frames / count, 7 if data.actions == "bridge" else 10
            convention = Convention(kind=data.actions, width=width)
        blank = np.zeros((history + 1, *codec.stored_shape()), codec.dtype)
        clip = Clip("", Path(), np.zeros((max(round(length) - 1, history), width), np.float32), 0)
        windows = Windows(name, [clip] * count, lambda _, start, n: blank[:n], history, "normalised", NPZ)
        windows.convention = convention
        return windows

    def preparation_flops(self) -> dict[str, int]:
        """Of the validation episodes too."""
        data, frames = self.recipe.data, float(self.recipe.data.frames)
        if data.path or data.packaged:
            episodes = self.listing.split.train + self.listing.split.held_out
            frames = len(episodes) * (self._survey(episodes) or (None, 0))[1]
        with flop_counter() as counter:
            self.new_codec().store(torch.empty(1, 3, self.resolution, self.resolution, device=META))
        return {"encoder": round(frames * counter.get_total_flops())} if self.recipe.model.vae else {}

    def describe(self) -> dict[str, Any]:
        shape, data, windows = self.new_codec().stored_shape()[-3:], self.recipe.data, self.dataset
        if shape[-1] % (patch := self.recipe.model.patch):
            raise UserError(f"model.patch = {patch} must divide the side of a latent, which is {shape[-1]}.")
        return {
            "latent_shape": list(shape),
            "actions": windows.convention.model_dump(exclude_none=True),
            "action_statistics": conventions.statistics(windows.actions)
            if data.actions == "normalised"
            else None,
            "listing": self.listing.mark if data.path or data.packaged else None,
        }

    def check_init(self, there: dict[str, Any], here: dict[str, Any]) -> str | None:
        """Action statistics come with the weights, so they may differ. A folder may stand for a hub's VAE."""
        old, vae = (config["architecture"].get("vae") for config in (there, here))
        if old and vae and vae["name"].startswith(LOCAL) and not old["name"].startswith(LOCAL):
            there = there | {"architecture": there["architecture"] | {"vae": vae}}
        return next((k for k in ("architecture", "latent_shape", "actions") if there[k] != here[k]), None)

    def needs(self, last: str) -> list[Need]:
        vae = self.recipe.model.vae
        return [*(vae.downloads if vae else ()), *super().needs(last)]

    def scoring_needs(self) -> list[Need]:
        settings = self.recipe.evaluate
        own: dict[str, Need] = {"lpips": settings.lpips, "fvd": I3D}
        return [*super().scoring_needs(), *(need for name, need in own.items() if name in settings.metrics)]

    def metrics(self, model: WorldModel | None) -> dict[str, Metric]:
        return super().metrics(model) | dict.fromkeys(("ssim", "psnr", "lpips", "fvd"), OF_ROLLOUTS)

    @torch.no_grad()
    def images(self, data: Tensor) -> Tensor:
        return self._viewer.decode(self._viewer.encode(data)).clamp(0, 1)

    def preview(self, model: WorldModel | None, path: Path) -> None:
        """The start of a few training episodes. With a model, each has its prediction beneath it."""
        windows, chunk = self.dataset, self.recipe.evaluate.chunk
        episodes = np.argsort(-windows.counts.clip(max=chunk), kind="stable")[:PREVIEW_EPISODES].tolist()
        length = windows.history + min(chunk, int(windows.counts[episodes].min()))
        if model is None:
            rows = [self.images(windows.frames(e, 0, length).to(self.device)) for e in episodes]
            del self._viewer  # The model has a decoder of its own.
        else:
            rollouts = Rollouts(model, windows, 0, chunk)
            rows = [row for e in episodes for row in torch.stack([*islice(rollouts.pairs(e), length)], 1)]
        save_grid(path, torch.cat(rows), length, ["truth", "model"] * len(episodes) if model else ())

    def samples_like(
        self, model: WorldModel, real: Windows | None, num: int, seed: int, rows: range
    ) -> Iterator[Tensor]:
        """The frames of the episodes' rollouts in order, and again with other noise if they are too few."""
        windows, row = real or self.open_dataset(held_out=True), rows.start
        while row < rows.stop:
            lap, window = divmod(row, len(windows))
            episode = int(windows.groups[window])
            rollouts = Rollouts(model, windows, seed + (lap << 32), self.recipe.evaluate.chunk)
            first = windows.history + window - int(windows.first_window[episode])
            for pair in islice(rollouts.pairs(episode), first, first + rows.stop - row):
                row += 1
                yield pair[1:].clamp(0, 1)

    @cached_property
    def _viewer(self) -> FrameCodec:
        return self.new_codec()

    def _survey(self, episodes: list[Episode]) -> tuple[Convention, float] | None:
        """The convention and the mean length, from the actions of a few episodes, if those can be read."""
        clips = []
        for episode in episodes[:: max(1, len(episodes) // SURVEYED)]:
            with suppress(Damaged):
                clips.append(Clip(episode.name, Path(), episode.open().actions, 0))
        if not (clips := of_one_width([clip for clip in clips if len(clip.actions)])[0]):
            return None
        actions, origin = np.concatenate([clip.actions for clip in clips]), self.listing.source.origin
        convention, _ = conventions.convert(self.recipe.data.actions, origin, actions, self.listing.name)
        return convention, len(actions) / len(clips)
