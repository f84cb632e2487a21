"""The memorisation check: each sample beside the training images of its class that are most like it."""

import json
from pathlib import Path

import numpy as np
import torch

from priming.core.console import progress, say
from priming.core.errors import UserError
from priming.core.features.clip import Clip
from priming.core.pictures import save_grid
from priming.core.sampling import claim_folder
from priming.core.storage import checksum, write_text
from priming.core.train.memory import even_parts
from priming.imagenet.model import ImageModel
from priming.imagenet.task import ImageTask

BATCH = 64


def write_neighbours(
    task: ImageTask,
    model: ImageModel,
    classes: list[str] | None,
    num: int,
    nearest: int,
    seed: int,
    clip: str,
    out: Path | None,
) -> None:
    """`grid.png` has a row for each sample, and `neighbours.json` the cosine similarities."""
    data, known = task.dataset, task.labels_in(model, task.dataset).tolist()
    spread = [known[i * len(known) // num] for i in range(num)]
    labels = model.labels(classes, num) if classes else torch.tensor(spread)
    if missing := set(labels.tolist()) - set(known):
        raise UserError(f"{data.name} has no images of the class {model.name(missing.pop())}.")
    encoder = Clip(clip).to(model.device)
    record = {
        "model": checksum(model.generator.state_dict()),
        "weights": model.weights,
        "data": data.fingerprint,
    }
    out = claim_folder(
        out, record | {"labels": labels.tolist(), "seed": seed, "encoder": clip, "nearest": nearest}
    )

    samples = torch.cat(list(model.stream(labels, seed)))
    sheet = torch.ones(num, 1 + nearest, *samples.shape[1:])
    sheet[:, 0], found = samples, {}
    searched = {label: data.members[known.index(label)] for label in labels.unique().tolist()}
    with progress("Searching", sum(map(len, searched.values()))) as advance:
        for label, members in searched.items():
            rows = (labels == label).nonzero()[:, 0].tolist()
            queries, similarities = encoder.images(samples[rows]), []
            for part in even_parts(len(members), BATCH):
                images = task.images(data.load(members[part]).data.to(model.device))
                similarities.append(queries @ encoder.images(images).T)
                advance(len(images))
            best = torch.cat(similarities, 1).topk(min(nearest, len(members)))
            for row, values, places in zip(rows, best.values.tolist(), best.indices.tolist(), strict=True):
                sheet[row, 1 : 1 + len(places)] = task.images(data.load(members[np.array(places)]).data)
                found[row] = {"class": model.classes[label], "places": places, "similarities": values}
    write_text(out / "neighbours.json", json.dumps([found[row] for row in range(num)], indent=2) + "\n")
    save_grid(out / "grid.png", sheet.flatten(0, 1), 1 + nearest, [model.name(x) for x in labels.tolist()])
    highest = max(each["similarities"][0] for each in found.values())
    say(f"Each row of {out / 'grid.png'} is a sample, then its nearest training images.")
    say(f"The highest cosine similarity is {highest:.3f}.")
