"""An update of stage 2 as the paper describes it, with nothing clever: the baseline of the benchmarks.

Features are computed without a graph, the plans by Sinkhorn's log-domain iteration, and the encoders are run
again to carry the gradient to the images. Nothing is cached or compiled. The networks, their precision, the
random draws and the scales are the trainer's own, so the two gradients can be compared.
"""

import math
from collections import Counter

import torch
from torch import Tensor

from priming.core.data.dataset import Condition, map_condition, take
from priming.core.features.encoders import Features
from priming.core.precision import full_precision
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


def plain_update(stage: Posttrain, step: int, rounds: int = 1000) -> None:
    """Leave the update's gradient on the generator."""
    s, model, draws = stage.settings, stage.model, stage.draws(step)
    indices = stage.dataset.draw_groups(draws.key, s.groups, s.real)
    data, condition = stage.on_device(stage.dataset.load(indices.ravel()))

    def generate(purpose: str, count: int, condition: Condition) -> Tensor:
        noise = model.noise(draws, purpose, count).flatten(0, 1)
        return model.generator(noise, map_condition(lambda x: x.repeat_interleave(count, 0), condition))

    def encode(outputs: Tensor, decode=model.codec.decode) -> Features:
        parts = [stage.matching.encode(decode(part)) for part in outputs.split(BATCH)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    with stage.autocast():
        with torch.no_grad():
            condition = model.embed(take(condition, slice(None, None, s.real)))
        outputs = generate("active", s.active, condition)
    with stage.autocast(), torch.no_grad():
        sides = encode(outputs), encode(generate("reference", s.reference, condition))
        sides += (encode(model.codec.encode(data), model.codec.images),)
    active, reference, real = ({k: x.unflatten(0, (s.groups, -1)) for k, x in side.items()} for side in sides)
    scales = stage.matching.scales(reference, real)
    gradients = _feature_gradients(stage, active, reference, real, scales, rounds)

    pulled = []
    for start in range(0, len(outputs), BATCH):
        part = outputs[start : start + BATCH].detach().requires_grad_()
        with stage.autocast():
            replayed = stage.matching.encode(model.codec.decode(part))
        wanted = [gradients[name][start : start + BATCH] for name in replayed]
        pulled += torch.autograd.grad([*replayed.values()], part, wanted)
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
