"""DPG-Bench's rules (Hu et al., 2024): from yes-or-no answers to a score."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from priming.core.errors import UserError
from priming.t2i.tables import read_table

COLUMNS = ("item_id", "proposition_id", "dependency", "tuple", "question_natural_language")


class Question(NamedTuple):
    """It counts only if its `parents` were answered yes. `category` is such as `entity - whole`."""

    number: int
    parents: tuple[int, ...]
    category: str
    text: str


def read_questions(path: Path, skip_first_row: bool) -> dict[str, list[Question]]:
    """By item, in the file's order."""
    items: dict[str, dict[int, Question]] = {}
    for row in list(read_table(path, {name: (name,) for name in COLUMNS}))[skip_first_row:]:
        item, number, parents, kind, text = row.values()
        if not re.fullmatch(r"\d+", number) or not re.fullmatch(r"\d+(\s*,\s*\d+)*", parents):
            raise UserError(
                f"In {path}, item {item!r} has proposition_id {number!r} and dependency {parents!r}. "
                "They must be a whole number, and whole numbers with commas between them."
            )
        numbers = tuple(filter(None, map(int, parents.split(","))))
        question = Question(int(number), numbers, kind.partition("(")[0].strip(), text)
        items.setdefault(item, {})[question.number] = question
    if not items:
        raise UserError(f"There are no questions in {path}.")
    return {item: list(questions.values()) for item, questions in items.items()}


def score_image(questions: Sequence[Question], answers: Sequence[str]) -> float | None:
    """The share that hold, or `None` if one depends on a question that is missing.

    As in the official scorer, this is one pass in place: a parent that comes later still has its own answer.
    """
    holds = {question.number: answer == "yes" for question, answer in zip(questions, answers, strict=True)}
    for question in questions:
        for parent in question.parents:
            if parent not in holds:
                return None
            if not holds[parent]:
                holds[question.number] = False
                break
    return fmean(holds.values())


def summarise(
    items: Mapping[str, Sequence[Question]], answers: Mapping[str, Sequence[Sequence[str]]]
) -> dict[str, Any]:
    """`answers[item][image][question]`. Categories, as officially, take the last image's plain answers."""
    scores, dropped = {}, []
    categories: dict[str, dict[str, list[bool]]] = {"l1": {}, "l2": {}}
    for item, questions in items.items():
        images = [score_image(questions, each) for each in answers[item]]
        if None in images:
            dropped.append(item)
            continue
        scores[item] = fmean(score or 0 for score in images)
        for question, answer in zip(questions, answers[item][-1], strict=True):
            categories["l1"].setdefault(question.category.partition("-")[0].strip(), []).append(
                answer == "yes"
            )
            categories["l2"].setdefault(question.category, []).append(answer == "yes")
    if not scores:
        raise UserError("Every item depends on a question that is missing, so there is no score.")
    shares = {level: {name: 100 * fmean(x) for name, x in each.items()} for level, each in categories.items()}
    return {"score": 100 * fmean(scores.values()), **shares, "items": scores, "dropped": dropped}
