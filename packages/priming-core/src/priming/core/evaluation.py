"""Scoring a model against real samples, in an encoder that its training did not use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from priming.core.console import progress
from priming.core.data.prefetch import prefetch
from priming.core.errors import UserError
from priming.core.features.encoders import Encoder
from priming.core.losses.frechet import MAX_DIM
from priming.core.metrics.coverage import NEIGHBOURS, precision_recall
from priming.core.metrics.moments import Moments, frechet_distance, matrix_root
from priming.core.pictures import to_bytes
from priming.core.precision import full_precision
from priming.core.task import Model, Task
from priming.core.train.memory import even_parts

BATCH = 50
MAX_REAL = 50_000


def evaluate(task: Task, model: Model, num: int | None = None, seed: int = 0) -> dict[str, Any]:
    """The Fréchet distance, precision and recall of `num` samples, with what was scored against what."""
    settings, device = task.recipe.evaluate, model.device
    num = settings.num if num is None else num
    if settings.encoder.label in model.config["training_encoders"]:
        raise UserError(
            f"This model was trained in {settings.encoder.label}, so a score there would flatter it. "
            "Choose another with --set evaluate.encoder.name=NAME."
        )
    dataset = task.open_dataset(held_out=True)
    if min(num, len(dataset)) <= NEIGHBOURS:
        raise UserError(
            f"Scoring needs at least {NEIGHBOURS + 1} generated and {NEIGHBOURS + 1} real samples."
        )
    samples = task.samples_like(model, dataset, num, seed)
    encoder = settings.encoder.build().to(device)
    indices = dataset.subset(0, MAX_REAL)
    stored = prefetch(lambda part: dataset.load(indices[part]).data, even_parts(len(indices), BATCH), 1)
    images = (model.codec.decode(model.codec.encode(data.to(device))) for data in stored)
    real = extract(encoder, images, len(indices), "Encoding real samples")
    generated = extract(encoder, samples, num, "Encoding generated samples")
    trained_on = dataset.fingerprint == model.config["data"]["fingerprint"]
    result = {
        "metrics": compare(generated, real),
        "num_samples": num,
        "seed": seed,
        "weights": model.weights,
        "stage": model.config["stage"],
        "step": model.config["step"],
        "encoder": {
            "name": settings.encoder.label,
            "size": getattr(encoder.network, "size", None),
            "dim": real.shape[1],
            "used_in_training": False,
        },
        "reference": {
            "name": dataset.name,
            "num_samples": len(real),
            "resolution": model.shape[-1],
            "split": "training" if trained_on else "held-out" if dataset.held_out else "unknown",
        },
    }
    if min(num, len(real)) < 10_000:
        result["note"] = "Few samples bias the Fréchet distance upward. Compare scores only at equal counts."
    return result


@torch.no_grad()
def extract(encoder: Encoder, batches: Iterable[Tensor], count: int, label: str) -> Tensor:
    """Features `[count, dim]` in full fp32, of images rounded to 8 bits as they would be saved."""
    features = []
    with progress(label, count) as advance:
        for images in batches:
            with full_precision(images.device):
                features.append(
                    torch.cat([x.flatten(1) for x in encoder(to_bytes(images) / 255).values()], 1)
                )
            if features[-1].shape[1] > MAX_DIM:
                raise UserError(f'evaluate.encoder gives over {MAX_DIM:,} features. Set readouts = ["mean"].')
            advance(len(images))
    return torch.cat(features)


def compare(generated: Tensor, real: Tensor) -> dict[str, float]:
    """Scores from features `[n, dim]`."""
    ours, theirs = Moments.of(generated), Moments.of(real)
    root = matrix_root(theirs.covariance(unbiased=True))
    distance = frechet_distance(ours.mean, ours.covariance(unbiased=True), theirs.mean, root)
    precision, recall = precision_recall(generated, real)
    return {"fd": max(distance.item(), 0.0), "precision": precision, "recall": recall}
