"""Real statistics: measured on a data set, or in `.npz` files of our own or of others."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import warn
from priming.core.data.dataset import Dataset
from priming.core.data.prefetch import prefetch
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.evaluation.judges import Judge, View
from priming.core.evaluation.summaries import Summary, summarise
from priming.core.features.encoders import Encoder
from priming.core.metrics.coverage import NEIGHBOURS
from priming.core.storage import FORMAT_VERSION, atomic, check_version, load_foreign
from priming.core.train.memory import even_parts

if TYPE_CHECKING:
    from priming.core.task import Task

BATCH = 50
OFFLINE = (
    "Or give a folder with a copy of it as --reference, or score against your data with --reference data."
)


class Reference(NamedTuple):
    """`origin` has the `name`, `num_samples`, `resolution`, `fingerprint` and `held_out`, where known."""

    summary: Summary
    origin: dict[str, Any]


def check_count(count: int) -> None:
    if count < max(NEIGHBOURS + 1, distributed.world_size()):
        raise UserError(
            f"Scoring needs at least {NEIGHBOURS + 1} generated and {NEIGHBOURS + 1} real samples."
        )


def measure(
    task: "Task", dataset: Dataset, encoders: Mapping[View, Encoder], keep: set[View], num: int
) -> dict[View, Reference]:
    """From up to `num` samples of a data set."""
    indices = np.sort(dataset.subset(0, num))
    check_count(len(indices))
    mine = indices[distributed.share(len(indices))]

    def images() -> Iterator[Tensor]:
        for data in prefetch(lambda part: dataset.load(mine[part]).data, even_parts(len(mine), BATCH), 1):
            yield task.images(data.to(task.device))

    origin = {"name": dataset.name, "num_samples": len(indices), "resolution": task.resolution}
    origin |= {"fingerprint": dataset.fingerprint, "held_out": dataset.held_out}
    found = summarise(encoders, keep, images(), len(indices), f"Encoding {len(indices):,} images")
    return {view: Reference(summary, origin) for view, summary in found.items()}


def save(path: Path, view: View, reference: Reference) -> None:
    _, mean, covariance, features = reference.summary
    origin = reference.origin | {"name": Path(reference.origin["name"]).name}  # The file may be shared.
    description = {"format_version": FORMAT_VERSION, "encoder": view.describe(), "origin": origin}
    tensors = {"mu": mean, "sigma": covariance, "features": features}
    arrays: dict[str, Any] = {name: x.cpu().numpy() for name, x in tensors.items() if x is not None}
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, description=json.dumps(description), **arrays)


def load(path: Path) -> tuple[Reference, dict[str, Any] | None]:
    """The statistics, and the description of their view if the file has one."""
    try:
        with np.load(path) as file:
            mean, covariance = (torch.from_numpy(file[name]).double() for name in ("mu", "sigma"))
            description = json.loads(str(file["description"])) if "description" in file else None
            features = torch.from_numpy(file["features"]) if description and "features" in file else None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not an .npz file with the arrays mu and sigma ({error}).") from None
    if mean.ndim != 1 or covariance.shape != 2 * mean.shape or not (covariance + mean).isfinite().all():
        raise UserError(f"{path} must hold a finite mu [dim] and sigma [dim, dim].")
    if description is None:
        return Reference(Summary(None, mean, covariance, features), {"name": str(path)}), None
    check_version(description.get("format_version"), path)
    origin = description["origin"] | {"name": f"{description['origin']['name']}, in {path}"}
    return Reference(Summary(origin["num_samples"], mean, covariance, features), origin), description[
        "encoder"
    ]


def published(judge: Judge, resolution: int, folder: Path | None = None) -> Reference:
    """A judge's published statistics. A copy in `folder` is used before a download."""

    def local(file: Download) -> Path:
        copy = folder and folder / Path(file.file).name
        return copy if copy and copy.is_file() else file.fetch(OFFLINE)

    summary = load(local(judge.published[0]))[0].summary
    origin = {"name": judge.published[0].name, "resolution": resolution, "published": True}
    for file in judge.published[1:]:
        try:
            summary = summary._replace(features=load_foreign(local(file)).float())
            origin["features"] = file.name
        except UserError as error:
            warn(f"Precision and recall are left out. {error}")
    return Reference(summary, origin)


def choose(judge: Judge, stats: Path, resolution: int, alone: bool) -> Reference:
    """The statistics in a file or folder that belong to a judge. `alone`: there is no other judge."""
    if not stats.exists():
        raise UserError(
            f"The reference {stats} does not exist. Give an .npz file, a folder, data or published."
        )
    wanted, differences = judge.view.describe(), []
    for path in sorted(stats.glob("*.npz")) if stats.is_dir() else [stats]:
        reference, view = load(path)
        if view is None and stats.is_file():
            if not alone:
                raise UserError(
                    f"{path} does not name its encoder. Say which score it is for with one --metric."
                )
            return reference
        if view == wanted and reference.origin["resolution"] == resolution:
            return reference
        if view is not None:
            there, here = (
                view | {"resolution": reference.origin["resolution"]},
                wanted | {"resolution": resolution},
            )
            key = next(key for key in here if there.get(key) != here[key])
            differences.append(f" In {path.name} the {key} is {there.get(key)}, and here it is {here[key]}.")
    if judge.published and stats.is_dir():
        return published(judge, resolution, stats)
    raise UserError(f"{stats} has no statistics that suit {judge.name}.{''.join(differences[:2])}")
