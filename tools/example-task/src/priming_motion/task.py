"""Sequences of actions `[time, columns]` for each of a few goals, matched with no encoder."""

import zlib

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import PositiveInt
from torch import nn

from priming.core.codec import Values
from priming.core.data.dataset import Batch, Dataset
from priming.core.errors import UserError
from priming.core.randomness import Draws
from priming.core.recipe import Recipe
from priming.core.settings import Settings
from priming.core.storage import atomic
from priming.core.task import Model, Task


class Architecture(Settings):
    width: PositiveInt


class MotionRecipe(Recipe):
    model: Architecture


class Motions(Dataset):
    """Every fifth sequence of each goal is held out. `groups` numbers the goals from 0."""

    def __init__(self, name, actions, goals, held_out):
        labels, groups = np.unique(goals, return_inverse=True)
        late = np.concatenate([np.flatnonzero(groups == group)[4::5] for group in range(len(labels))])
        rows = np.isin(np.arange(len(groups)), late) == held_out
        self.name, self.held_out, self.goals = name, held_out, labels.tolist()
        self.actions, self.groups = actions[rows].astype(np.float32), groups[rows]
        self.fingerprint = str(zlib.crc32(self.actions.tobytes() + self.groups.tobytes()))

    def load(self, indices):
        return Batch(torch.from_numpy(self.actions[indices]), torch.from_numpy(self.groups[indices]))


def detours(count=2000):
    """A hand reaches for one of three goals, passing an obstacle on either side."""
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 16)
    goals, swerve = rng.integers(3, size=count), rng.choice([-1, 1], count) * rng.normal(0.6, 0.1, count)
    paths = np.exp(2j * np.pi * goals / 3)[:, None] * (2 * time + 1j * swerve[:, None] * np.sin(np.pi * time))
    return np.stack([paths.real, paths.imag], -1), goals


class Generator(nn.Module):
    def __init__(self, size, goals, width):
        super().__init__()
        self.read, self.goal = nn.Linear(size, width), nn.Embedding(goals, width)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, size))

    def forward(self, x, condition):
        return self.rest(self.read(x.flatten(1)) + self.goal(condition)).view_as(x)


class MotionModel(Model):
    task = "motion"

    def __init__(self, config):
        super().__init__(config)
        self.shape, self.codec = tuple(config["shape"]), Values()
        self.generator = Generator(np.prod(self.shape), len(config["goals"]), config["architecture"]["width"])


class MotionTask(Task):
    recipe_type, model_type, of_images = MotionRecipe, MotionModel, False

    def open_dataset(self, held_out):
        if not (path := self.data_path()):
            return Motions("detours", *detours(), held_out)
        try:
            with np.load(path) as file:
                actions, goals = file["actions"], file["goals"]
        except (ValueError, TypeError, KeyError):
            actions = goals = None
        if np.ndim(actions) != 3 or np.shape(goals) != (len(actions),):
            raise UserError(f"{path} must be an .npz of actions [n, time, columns] and goals [n].")
        return Motions(str(path), actions, goals, held_out)

    def describe(self):
        return {"shape": list(self.dataset.actions.shape[1:]), "goals": self.dataset.goals}

    def samples_like(self, model, real, num, seed, rows):
        if real is None:
            goals = np.arange(len(model.config["goals"]))
        elif real.goals == model.config["goals"]:
            goals = real.groups[real.subset(0, num)]
        else:
            raise UserError(f"{real.name} has other goals than the model.")
        goals = torch.from_numpy(np.resize(goals, num)[rows]).to(model.device)
        yield model.generate(goals, Draws((seed,), rows, model.device))

    def preview(self, model, path):
        shown = (
            next(self.samples_like(model, None, 90, 0, range(90))).cpu()
            if model
            else self.dataset.actions[self.dataset.subset(0, 90)]
        )
        figure = Figure(figsize=(4, 4))
        figure.subplots().plot(shown[..., 0].T, shown[..., -1].T, linewidth=0.5)
        with atomic(path) as temporary:
            figure.savefig(temporary, format="png")
