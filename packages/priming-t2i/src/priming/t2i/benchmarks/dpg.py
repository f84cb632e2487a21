"""DPG-Bench's prompts and folder layout, and a run from a model or from that folder to a score."""

import re
from pathlib import Path
from typing import Any

from einops import rearrange
from PIL import Image

from priming.core.console import progress
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.t2i.benchmarks.answerers import Answerer, load_answerer
from priming.t2i.benchmarks.dpg_rules import Question, read_questions, summarise
from priming.t2i.benchmarks.running import EACH, Drawing, read_image, save_image
from priming.t2i.data.pairs import digest
from priming.t2i.tables import read_table

QUESTIONS = Download(
    "https://raw.githubusercontent.com/TencentQQGYLab/ELLA/3c228f1dc6c4d3cad0a47493816151a419f14db3/dpg_bench",
    "dpg_bench.csv",
    sha256="68f507652a49aaa4f103f17bbf25e2322a9a318dc61380e6534b749fbf9317aa",
)
COMPLETE = "8bfb8b59ea89d83e"
"""The `digest` of the benchmark's 1,065 item ids, sorted and with spaces between them."""
STAND_IN = "This is not a DPG-Bench score, which takes mPLUG's answers on all 1,065 items."


def read_items(path: Path) -> dict[str, str]:
    """Each item's prompt. The file of questions has them too."""
    items: dict[str, str] = {}
    for row in read_table(path, {"id": ("item_id",), "prompt": ("prompt", "text")}):
        if not re.fullmatch(r"\w[\w.-]{0,59}", row["id"]):
            raise UserError(f"In {path}, the item_id {row['id']!r} cannot be the name of a file.")
        if not items.setdefault(row["id"], row["prompt"]):
            raise UserError(f"In {path}, item {row['id']} has no prompt.")
    if not items:
        raise UserError(f"There are no prompts in {path}.")
    return items


def write_layout(drawing: Drawing, items: dict[str, str]) -> Path:
    """`ITEM.png`, a 2 x 2 grid with no gaps. The official scorer needs a folder with nothing else."""
    files = [f"images/{item}.png" for item in items]
    for number, images in drawing.draw("dpg", list(items.values()), files):
        save_image(drawing.folder / files[number], rearrange(images, "(a b) c h w -> c (a h) (b w)", a=2))
    return drawing.folder / "images"


def quadrants(path: Path) -> list[Image.Image]:
    grid = read_image(path)
    if grid.shape[0] != grid.shape[1] or len(grid) % 2:
        raise UserError(f"{path} is not a 2 x 2 grid of square images.")
    return [Image.fromarray(x) for x in rearrange(grid, "(a h) (b w) c -> (a b) h w c", a=2, b=2)]


def judge(folder: Path, items: dict[str, list[Question]], answerer: Answerer) -> dict[str, Any]:
    answers = {}
    with progress("Answering", len(items)) as advance:
        for item, questions in items.items():
            texts = [question.text for question in questions]
            answers[item] = [answerer(image, texts) for image in quadrants(folder / f"{item}.png")]
            advance()
    summary = summarise(items, answers)
    standard = answerer.official and digest(" ".join(sorted(items)).encode()) == COMPLETE
    notes = [STAND_IN] * (not standard)
    if summary["dropped"]:
        notes.append(f"Left out, as a question's parent is missing: {', '.join(summary['dropped'])}.")
    metrics = {"dpg_bench" if standard else "stand_in": summary.pop("score")} | summary.pop("l1")
    return {"metrics": metrics, "judges": {"answerer": answerer.name}, "note": " ".join(notes), **summary}


def run(
    drawing: Drawing, questions: Path | None, prompts: Path | None, score: bool, answerer: str, skip: bool
) -> dict[str, Any]:
    if score or not prompts:
        questions = questions.expanduser() if questions else QUESTIONS.fetch("Or give a copy as --questions.")
    table = prompts.expanduser() if prompts else questions
    assert table
    items, folder = read_items(table), drawing.source
    if drawing.drawn:
        folder = folder / "images" if (folder / "images").is_dir() else folder
        if absent := [item for item in items if not (folder / f"{item}.png").is_file()]:
            raise UserError(
                f"{folder} lacks {len(absent):,} of {len(items):,} grids, such as {absent[0]}.png."
            )
    if score:
        assert questions
        known = read_questions(questions, skip)
        if unknown := [item for item in items if item not in known]:
            raise UserError(f"{questions} has no questions for {len(unknown):,} items, such as {unknown[0]}.")
        try:  # Before the images are drawn, so that a missing judge costs nothing.
            network = load_answerer(answerer, drawing.device)
        except UserError as error:
            raise UserError(f"{error}\nWith --no-score, the images are written without any judge.") from None
    folder = folder if drawing.drawn else write_layout(drawing, items)
    result = {"folder": str(folder), "num_prompts": len(items), "num_samples": EACH * len(items)}
    if not score:
        return result
    return result | judge(folder, {item: known[item] for item in items}, network) | {"skip_first_row": skip}
