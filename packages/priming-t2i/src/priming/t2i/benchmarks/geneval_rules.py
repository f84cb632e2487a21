"""GenEval's rules (Ghosh, Hajishirzi and Schmidt, 2023): whether detected objects satisfy a prompt."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

OBJECTS = (  # noqa: SIM905
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,"
    "tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,laptop,computer mouse,"
    "tv remote,computer keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,"
    "scissors,teddy bear,hair drier,toothbrush"
).split(",")
"""COCO's classes in the detector's order, with GenEval's three longer names."""
Colour = Literal["red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white"]
Relation = Literal["left of", "right of", "above", "below"]
MOST = 16


class Clause(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str = Field(alias="class")
    count: PositiveInt
    color: Colour | None = None
    position: tuple[Relation, NonNegativeInt] | None = None
    """Against the objects of an earlier clause."""

    @field_validator("name")
    @classmethod
    def _can_be_detected(cls, name: str) -> str:
        if name not in OBJECTS:
            raise ValueError(f"the detector has no class {name!r}")
        return name


class Prompt(BaseModel):
    """A line of GenEval's metadata."""

    model_config = ConfigDict(frozen=True)

    tag: str
    prompt: str
    include: tuple[Clause, ...] = Field(min_length=1)
    exclude: tuple[Clause, ...] = ()

    @model_validator(mode="after")
    def _refers_back(self) -> Self:
        if any(clause.position and clause.position[1] >= n for n, clause in enumerate(self.include)):
            raise ValueError("a position must refer to an earlier clause")
        return self


class Detection(NamedTuple):
    """`box` is left, top, right and bottom; `mask` is of the whole image."""

    name: str
    score: float
    box: tuple[int, ...]
    mask: Any = None


def confident(detections: Iterable[Detection], tag: str) -> dict[str, list[Detection]]:
    """By class, best first."""
    kept: dict[str, list[Detection]] = {}
    for each in sorted(detections, key=lambda each: -each.score):
        if each.score > (0.9 if tag == "counting" else 0.3):
            kept.setdefault(each.name, []).append(each)
    return {name: found[:MOST] for name, found in kept.items()}


def relations(a: Detection, b: Detection) -> set[str]:
    """Where `a` is from `b`. An offset counts only beyond a tenth of the two objects' sizes."""
    corners = np.array([a.box, b.box], float).reshape(2, 2, 2)
    centres, sizes = corners.mean(1), np.abs(corners[:, 1] - corners[:, 0])
    offset = centres[0] - centres[1]
    clear = np.sign(offset) * np.maximum(np.abs(offset) - 0.1 * sizes.sum(0), 0)
    if (np.abs(clear) < 1e-3).all():
        return set()
    x, y = clear / np.linalg.norm(offset)
    holds = {"left of": x < -0.5, "right of": x > 0.5, "above": y < -0.5, "below": y > 0.5}
    return {name for name in holds if holds[name]}


def fault(prompt: Prompt, detections: Iterable[Detection], colour: Callable[[Detection], str]) -> str | None:
    """The first way in which an image fails its prompt, if there is one."""
    objects, matched = confident(detections, prompt.tag), []
    for clause in prompt.include:
        found = objects.get(clause.name, [])[: clause.count]
        matched.append(found)
        if len(found) < clause.count:
            return f"found {len(found)} of {clause.count} {clause.name}"
        if clause.color and (wrong := [seen for seen in map(colour, found) if seen != clause.color]):
            return f"the {clause.name} is {wrong[0]}, not {clause.color}"
        if clause.position:
            relation, other = clause.position
            if not all(relation in relations(a, b) for a in found for b in matched[other]):
                return f"the {clause.name} is not {relation} the {prompt.include[other].name}"
    for clause in prompt.exclude:
        if (count := len(objects.get(clause.name, []))) >= clause.count:
            return f"found {count} {clause.name}, which is too many"
    return None


def summarise(verdicts: Sequence[tuple[Prompt, bool]]) -> dict[str, Any]:
    """From each image's prompt and whether it is correct. Every task counts equally in `overall`."""
    by_task: dict[str, list[bool]] = {}
    by_prompt: dict[Prompt, bool] = {}
    for prompt, correct in verdicts:
        by_task.setdefault(prompt.tag, []).append(correct)
        by_prompt[prompt] = by_prompt.get(prompt, False) or correct
    tasks = {tag: fmean(each) for tag, each in by_task.items()}
    return {
        "overall": fmean(tasks.values()),
        "tasks": tasks,
        "correct_images": fmean(correct for _, correct in verdicts),
        "correct_prompts": fmean(by_prompt.values()),
    }
