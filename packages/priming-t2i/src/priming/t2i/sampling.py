"""The `sample` command's folder: images named by prompt, and a captioned sheet of them."""

from pathlib import Path
from typing import Any

from priming.core.console import say, warn
from priming.core.errors import UserError
from priming.core.pictures import save_grid
from priming.core.sampling import claim_folder, write_images
from priming.core.storage import checksum
from priming.t2i.data.garments import EXAMPLES
from priming.t2i.model import Sampler, TextModel
from priming.t2i.tables import read_prompts

PROMPTS = "prompts.txt"
"""Beside a run's grids: the captions of their rows."""
GENERAL = ("a photo of a cat", "a red car on a country road", "a bowl of fruit", "a lighthouse at sunset")
EACH = 4
ROWS, COLUMNS = 24, 12


def example_prompts(source: Path, model: TextModel) -> list[str]:
    """For when none are given. A model holds none of its captions, but its run folder does."""
    say("No --prompt was given, so these are examples.")
    if model.config["data"]["packaged"]:
        return list(EXAMPLES)
    previewed = source.expanduser() / "samples" / PROMPTS
    return read_prompts(previewed) if previewed.is_file() else list(GENERAL)


def provenance(model: TextModel, sampler: Sampler, seed: int) -> dict[str, Any]:
    """All that a set of images follows from, besides its prompts."""
    weights = {"model": checksum(model.generator.state_dict()), "weights": model.weights}
    return weights | sampler.describe() | {"seed": seed}


def write_samples(
    model: TextModel, prompts: list[str], num: int | None, sampler: Sampler, seed: int, out: Path | None
) -> None:
    if any("\ud800" <= letter <= "\udfff" for prompt in prompts for letter in prompt):
        raise UserError("A prompt is not valid UTF-8. Check the terminal's encoding, or use --prompts FILE.")
    num = num or EACH * len(prompts)
    if num < len(prompts):
        warn(f"--num counts images in all, so only the first {num:,} of {len(prompts):,} prompts are drawn.")
        prompts = prompts[:num]
    model.text.tokenise.survey(prompts, "prompts")
    out = claim_folder(out, provenance(model, sampler, seed) | {"num": num, "prompts": prompts})
    in_turn = [prompts[index % len(prompts)] for index in range(num)]
    # Image i is of prompt i mod n, so the sheet's rows are the first prompts, and its columns their turns.
    rows, columns = min(len(prompts), ROWS), min(num // len(prompts), COLUMNS)
    shown = [row + column * len(prompts) for row in range(rows) for column in range(columns)]
    images = write_images(out, model.stream(in_turn, sampler, seed), in_turn, shown)
    save_grid(out / "grid.png", images, columns, prompts[:rows])
    say(f"A sheet of them, from the {model.weights} weights, is {out / 'grid.png'}")
