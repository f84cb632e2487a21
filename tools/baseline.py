"""An update of stage 2 as the paper describes it, with nothing clever: the baseline of the benchmarks.

Features are computed without a graph, the plans by Sinkhorn's log-domain iteration, and the encoders are run
again to carry the gradient to the generator's outputs. As in the authors' code, ImageNet's generator keeps
its graph and the other two are run again. Nothing is cached, compiled or rewritten. The weights, their
precision, the random draws and the scales are the trainer's own, so the two gradients can be compared.
"""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from priming.core.data.dataset import Batch, Condition, map_condition, take
from priming.core.features.encoders import Features
from priming.core.precision import full_precision
from priming.core.task import Task
from priming.core.train.compiling import uncompile
from priming.core.train.posttrain import Posttrain

BATCH = 32
"""Images in one pass through the encoders, as in the authors' fastest setting."""


def log_sinkhorn(cost: Tensor, epsilon: float, tolerance: float, rounds: int) -> Tensor:
    n, m = cost.shape[-2:]
    kernel, v = -cost / epsilon, torch.zeros_like(cost[:, :1])
    for done in range(1, rounds + 1):
        u = -math.log(n) - (kernel + v).logsumexp(2, keepdim=True)
        v = -math.log(m) - (kernel + u).logsumexp(1, keepdim=True)
        if done % 10 == 0 and ((kernel + u + v).exp().sum(2) - 1 / n).abs().max() < tolerance:
            break
    return (kernel + u + v).exp()


def make_plain(stage: Posttrain) -> None:
    """Give the stage its networks as their libraries define them."""
    uncompile(stage.model)
    uncompile(stage.matching)
    if vae := getattr(stage.recipe.model, "vae", None):
        decoder = type(stage.model.codec.decoder)(vae.build(stage.device))
        stage.model.codec.decoder = decoder.to(memory_format=torch.channels_last)


def uncached(task: Task) -> Callable[[np.ndarray], Batch]:
    """Reads groups `[groups, real]`, and runs the text encoder or the VAE's on them there and then."""
    dataset, recipe = task.dataset, task.recipe
    if getattr(recipe.model, "vae", None):
        pixels = recipe.model_copy(update={"model": recipe.model.model_copy(update={"vae": None})})
        dataset, codec = type(task)(pixels).dataset, task.new_codec()

    def load(indices: np.ndarray) -> Batch:
        data, condition = dataset.load(indices.ravel())
        condition = take(condition, slice(None, None, indices.shape[1]))
        if task.model_type.task == "t2i":
            condition = dataset.tokenise(dataset.captions(indices[:, 0]))
        elif dataset is not task.dataset:
            frames = torch.cat([condition[0], data[:, None]], 1).to(task.device)
            stored = torch.stack([codec.store(window) for window in frames])
            data, condition = stored[:, -1], (stored[:, :-1], condition[1])
        return Batch(data.unflatten(0, indices.shape), condition)

    return load


def plain_update(
    stage: Posttrain, load: Callable[[np.ndarray], Batch], step: int, rounds: int = 1000
) -> None:
    """Leave the update's gradient on the generator."""
    s, model, draws = stage.settings, stage.model, stage.draws(step)
    batch = stage.on_device(load(stage.dataset.draw_groups(draws.key, s.groups, s.real)))
    data, condition = model.codec.draw(batch, draws)
    keeps_graph = model.task == "imagenet"

    def inputs(role: str, count: int) -> tuple[Tensor, Condition]:
        repeated = map_condition(lambda x: x.repeat_interleave(count, 0), condition)
        return model.noise(draws, role, count).flatten(0, 1), repeated

    def encode(outputs: Tensor, decode=model.codec.decode) -> Features:
        parts = [stage.matching.encode(decode(part), part) for part in outputs.split(BATCH)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    with stage.autocast(), torch.no_grad():
        condition = model.embed(condition)
        noise, repeated = inputs("active", s.active)
    with stage.autocast(), torch.set_grad_enabled(keeps_graph):
        outputs = model.generator(noise, repeated)
    with stage.autocast(), torch.no_grad():
        sides = encode(outputs), encode(model.generator(*inputs("reference", s.reference)))
        sides += (encode(model.codec.encode(data.flatten(0, 1)), model.codec.images),)
    active, reference, real = ({k: x.unflatten(0, (s.groups, -1)) for k, x in side.items()} for side in sides)
    scales = stage.matching.scales(reference, real)
    gradients = _feature_gradients(stage, active, reference, real, scales, rounds)

    pulled = []
    for rows in (slice(start, start + BATCH) for start in range(0, len(outputs), BATCH)):
        part = outputs[rows].detach().requires_grad_()
        with stage.autocast():
            replayed = stage.matching.encode(model.codec.decode(part), part)
        pulled += torch.autograd.grad(
            [*replayed.values()], part, [gradients[name][rows] for name in replayed]
        )
        if not keeps_graph:
            with stage.autocast():
                again = model.generator(noise[rows], take(repeated, rows))
            again.backward(pulled.pop())
    if keeps_graph:
        outputs.backward(torch.cat(pulled))


def _feature_gradients(stage: Posttrain, active, reference, real, scales, rounds: int) -> Features:
    objective, sizes = stage.settings.objective, Counter(name.partition("/")[0] for name in active)
    leaves = [x.requires_grad_() for x in active.values()]
    with full_precision(stage.device):
        for sign, others in ((1, real), (-1, reference)):
            costs, weights = [], []
            for name, x in active.items():
                a, b = (y.transpose(1, 2).flatten(0, 1).float() / scales[name] for y in (x, others[name]))
                squared = a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None] - 2 * a @ b.mT
                costs.append(squared.clamp(min=0) / 2)
                owner = name.partition("/")[0]
                weights += [stage.settings.encoders[int(owner)].weight / sizes[owner] / len(a)] * len(a)
            cost = torch.cat(costs)
            mix = objective.epsilon.items()
            plan = sum(w * log_sinkhorn(cost.detach(), e, objective.tolerance, rounds) for e, w in mix)
            (sign * (plan * cost).sum((1, 2)) @ cost.new_tensor(weights)).backward()
    return {name: x.grad.flatten(0, 1) for name, x in zip(active, leaves, strict=True)}
