"""The names of classes. ImageNet's are WordNet ids, such as n01443537, which also answer to their words."""

import difflib
import re
import unicodedata
from functools import cache
from typing import Any

import numpy as np

from priming.core.errors import UserError

TRAINING_IMAGES, VALIDATION_IMAGES = 1_281_167, 50_000


@cache
def _wordnet() -> Any:
    from timm.data import ImageNetInfo  # It takes seconds to import, and other data does without it.

    return ImageNetInfo("imagenet-1k")


def imagenet_classes() -> list[str]:
    return list(_wordnet().label_names())


def is_imagenet(classes: list[str]) -> bool:
    return len(classes) == 1000 and classes == imagenet_classes()


def words(name: str) -> list[str]:
    """What a class is called, the usual name first."""
    if re.fullmatch(r"n\d{8}", name):
        try:
            return str(_wordnet().label_name_to_description(name)).split(", ")
        except KeyError:
            pass
    return [name]


def are_imagenet(names: list[str]) -> bool:
    """Whether these are ImageNet's classes in order, in words. Copies differ in a few spellings."""
    if len(names) != 1000:
        return False
    pairs = zip(names, imagenet_classes(), strict=True)
    return sum(_loose(name.partition(",")[0]) in map(_loose, words(wnid)) for name, wnid in pairs) > 700


def numbered_like_imagenet(labels: np.ndarray, count: int) -> bool:
    return count in (TRAINING_IMAGES, VALIDATION_IMAGES) and labels.tolist() == list(range(1000))


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def same_classes(these: list[str], those: list[str]) -> bool:
    """Classes that have only numbers go with any others of the same count, in order."""
    only_numbers = numbered(len(these)) in (these, those) and set(these) != set(those)
    return these == those or (len(these) == len(those) and only_numbers)


def find(wanted: str, classes: list[str]) -> int | None:
    """The class that a text names, in any case. `None` means that the text is a number and no name."""
    if wanted in classes:
        return classes.index(wanted)
    text, known = _loose(wanted), [words(name) for name in classes]
    for ways in (
        [[name] for name in classes],
        [[each[0], ", ".join(each)] for each in known],
        known,
    ):
        if alike := [i for i, each in enumerate(ways) if text in map(_loose, each)]:
            break
    if len(alike) == 1:
        return alike[0]
    if wanted.strip().isdecimal():
        return None
    usual = [each[0] for each in known]
    close = [classes[i] + f" ({', '.join(known[i])})" * (usual[i] != classes[i]) for i in alike]
    if close := close or difflib.get_close_matches(wanted, usual):
        problem = "is more than one class" if alike else "is no class"
        raise UserError(f"There {problem} {wanted!r}. Did you mean {', '.join(close)}?")
    listed = ", ".join(usual[:20]) + ", ..." * (len(usual) > 20)
    raise UserError(f"There is no class {wanted!r}. The classes are: {listed}.")


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
