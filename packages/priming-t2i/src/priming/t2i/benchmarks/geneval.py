"""GenEval's prompts and folder layout, and a run from a model or from that folder to a score."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from priming.core.console import progress
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.settings import CLIP
from priming.core.storage import write_text
from priming.t2i.benchmarks.geneval_judges import ColourNamer, Detector
from priming.t2i.benchmarks.geneval_rules import Detection, Prompt, fault, summarise
from priming.t2i.benchmarks.running import EACH, Drawing, read_image, save_image
from priming.t2i.cli import DETECTOR
from priming.t2i.data.pairs import digest
from priming.t2i.tables import read_json_lines

PROMPTS = Download(
    "https://raw.githubusercontent.com/djghosh13/geneval/af4902f/prompts",
    "evaluation_metadata.jsonl",
    sha256="5c48e0813e812e3c373fa5c8ed07a8f0a483be30272b4427b0559c8048e67c13",
)
COMPLETE = "34d35cb596ccf8ab"
"""The `identity` of the benchmark's 553 prompts."""
OTHER_WEIGHTS = (
    "The detector is Meta's Mask2Former, and the official scorer has OpenMMLab's, so this is not an official "
    "score. That scorer reads the same folder."
)
STAND_IN = "This is not a GenEval score, which takes its own judges, all 553 prompts and four images of each."


def read_metadata(path: Path) -> list[tuple[dict[str, Any], Prompt]]:
    """Each line as it is, and checked."""
    found = []
    for number, record in read_json_lines(path):
        try:
            found.append((record, Prompt.model_validate(record)))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            where = ".".join(map(str, error["loc"]))
            raise UserError(
                f"Line {number} of {path} is not a GenEval prompt: {where}: {error['msg']}."
            ) from None
    if not found:
        raise UserError(f"There are no prompts in {path}.")
    return found


def identity(prompts: Iterable[Prompt]) -> str:
    return digest(*sorted(prompt.model_dump_json().encode() for prompt in prompts))


def write_layout(drawing: Drawing, lines: list[tuple[dict[str, Any], Prompt]]) -> Path:
    """`NNNNN/metadata.jsonl` and `NNNNN/samples/NNNNN.png`."""
    files = [f"{number:05d}/metadata.jsonl" for number in range(len(lines))]
    for number, images in drawing.draw("geneval", [prompt.prompt for _, prompt in lines], files):
        for index, image in enumerate(images):
            save_image(drawing.folder / f"{number:05d}" / "samples" / f"{index:05d}.png", image)
        write_text(drawing.folder / files[number], json.dumps(lines[number][0]) + "\n")
    return drawing.folder


def read_layout(folder: Path) -> list[tuple[Prompt, list[Path]]]:
    found = []
    for each in sorted(path for path in folder.iterdir() if path.is_dir() and path.name.isdecimal()):
        images = sorted(path for path in each.glob("samples/*.png") if path.stem.isdecimal())
        if not images:
            raise UserError(f"{each / 'samples'} has no images, so there is no score.")
        found.append((read_metadata(each / "metadata.jsonl")[0][1], images))
    if not found:
        raise UserError(
            f"{folder} is neither a model nor in GenEval's layout, such as 00000/samples/00000.png."
        )
    return found


def judge(
    layout: list[tuple[Prompt, list[Path]]],
    detect: Callable[[np.ndarray], list[Detection]],
    colour: Callable[[np.ndarray, Detection], str],
) -> dict[str, Any]:
    """The summary, and why each wrong image is wrong."""
    verdicts, faults = [], {}
    with progress("Judging", len(layout)) as advance:
        for prompt, paths in layout:
            for path in paths:
                if (image := read_image(path)).shape[0] != image.shape[1]:
                    raise UserError(f"{path} is not square, as the images to score must be.")
                if reason := fault(prompt, detect(image), partial(colour, image)):
                    faults["/".join(path.parts[-3:])] = reason
                verdicts.append((prompt, reason is None))
            advance()
    return summarise(verdicts) | {"faults": faults}


def run(drawing: Drawing, prompts: Path | None, score: bool, detector: str, clip: str) -> dict[str, Any]:
    if drawing.drawn:
        if prompts:
            raise UserError(
                f"{drawing.source} is a folder of images with its own prompts. Leave out --prompts."
            )
        read_layout(drawing.source)
    else:
        lines = read_metadata(
            prompts.expanduser() if prompts else PROMPTS.fetch("Or give a copy as --prompts.")
        )
    try:  # Before the images are drawn, so that a missing judge costs nothing.
        judges = (Detector(detector, drawing.device), ColourNamer(clip, drawing.device)) if score else None
    except UserError as error:
        raise UserError(f"{error}\nWith --no-score, the images are written without any judge.") from None
    folder = drawing.source if drawing.drawn else write_layout(drawing, lines)
    layout = read_layout(folder)
    result = {
        "folder": str(folder),
        "num_prompts": len(layout),
        "num_samples": sum(len(x) for _, x in layout),
    }
    if not judges:
        return result
    summary = judge(layout, *judges)
    whole = identity(prompt for prompt, _ in layout) == COMPLETE and all(len(x) == EACH for _, x in layout)
    standard = whole and (detector, clip) == (DETECTOR, CLIP)
    faults, metrics = summary.pop("faults"), {"geneval" if standard else "stand_in": summary.pop("overall")}
    return result | {
        "metrics": metrics | summary.pop("tasks") | summary,
        "judges": {"detector": detector, "colours": clip},
        "note": OTHER_WEIGHTS if standard else STAND_IN,
        "faults": faults,
    }
