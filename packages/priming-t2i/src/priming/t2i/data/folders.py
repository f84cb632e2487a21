"""A folder of images, with their captions in `.txt` files or in a table."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from priming.core.console import first_few, warn
from priming.core.data.folders import HELD_OUT, SPLIT, choose_split, entries, image_names, portable
from priming.core.data.image_cache import cache_images
from priming.core.errors import UserError
from priming.t2i.data.pairs import LAYOUTS, Pairs, caption_key, digest
from priming.t2i.tables import CAPTION, TABLES, read_caption, read_table

COLUMNS = {"file": ("file_name", "filename", "file", "image", "image_path", "path"), "caption": CAPTION}


class Folder(Pairs):
    """An image may have several captions, and is then in several pairs. `decode` must come before `image`."""

    def __init__(self, path: Path, held_out: bool) -> None:
        self.root, self.held_out = choose_split(path, held_out)
        self.name, self.fingerprint = str(self.root), ""
        if not (names := list(image_names(self.root))):
            raise UserError(f"There are no images or .tar shards in {self.root}. {LAYOUTS}")
        captions, splits = _from_tables(path, self.root, names)
        if not captions and not any(_sidecar(self.root / name) for name in names):
            # A table may lie beside the folder that was given, as it does beside train/ and val/.
            captions, splits = _from_tables(path.absolute().parent, self.root, names)
        if self.root == path:
            names = self._choose(names, splits, held_out)
        found = captions | _beside(self.root, [name for name in names if not captions.get(name)])
        self.files = [name for name in names if found[name]]
        if not self.files:
            raise UserError(f"None of the {len(names):,} images in {self.root} has a caption. {LAYOUTS}")
        if bare := [name for name in names if not found[name]]:
            warn(
                f"{len(bare):,} of {len(names):,} images have no caption, and are left out: {first_few(bare)}"
            )
        self.captions = [caption for name in self.files for caption in found[name]]
        self.owners = np.arange(len(self.files)).repeat([len(found[name]) for name in self.files])
        self.keys = np.array([caption_key(caption) for caption in self.captions], np.uint64)

    def _choose(self, names: list[str], splits: dict[str, str], held_out: bool) -> list[str]:
        """With no train/ folder, a `split` column or a folder such as val/ may still hold images out."""
        by_split: dict[str, list[str]] = {}
        known = SPLIT.format(f"train|training|dev|{HELD_OUT}")
        if odd := sorted(word for word in set(splits.values()) if word and not re.fullmatch(known, word)):
            warn(f"Images of these splits train, as only val, dev and test are held out: {first_few(odd)}")
        for name in names:
            word = splits.get(name, "").lower() or name.partition("/")[0] * ("/" in name)
            found = re.fullmatch(SPLIT.format(f"dev|{HELD_OUT}"), word)
            by_split.setdefault(word if found else "", []).append(name)
        if "" not in by_split or len(by_split) == 1:
            return names
        split, self.held_out = max(by_split) if held_out else "", held_out
        self.name += f" ({split or 'without ' + ', '.join(sorted(by_split)[1:])})"
        return by_split[split]

    def decode(self, size: int, cache: Path | None) -> None:
        """Build or open the image cache, and leave out the images that cannot be read."""
        self.pixels, rows, checksums = cache_images(self.root, lambda: self.files, size, cache)
        if not len(kept := np.flatnonzero(rows[self.owners] >= 0)):
            raise UserError(f"None of the {len(self.files):,} images in {self.root} can be read.")
        self.captions = [self.captions[index] for index in kept]
        self.keys, self.owners = self.keys[kept], self.owners[kept]
        self.rows, self.fingerprint = rows[self.owners], digest(self.keys, checksums[self.owners])

    def caption(self, index: int) -> str:
        return self.captions[index]

    def image(self, index: int) -> np.ndarray:
        return self.pixels[self.rows[index]]


def _beside(root: Path, names: list[str]) -> dict[str, list[str]]:
    """The captions in `.txt` files. Faulty files are counted, so that they can all be mended at once."""
    captions: dict[str, list[str]] = {}
    faults = []
    for name in names:
        try:
            caption = read_caption(file) if (file := _sidecar(root / name)) else ""
            captions[name] = [caption] if caption else []
        except UserError as error:
            faults.append(str(error))
    if faults:
        rest = [f"There are faults in {len(faults) - 5:,} more caption files."] * (len(faults) > 5)
        raise UserError("\n".join(faults[:5] + rest))
    return captions


def _sidecar(image: Path) -> Path | None:
    """`photo.txt` or `photo.jpg.txt`."""
    files = [file for end in (".txt", ".TXT") for file in (Path(f"{image}{end}"), image.with_suffix(end))]
    return next((file for file in files if file.is_file()), None)


def _from_tables(top: Path, root: Path, names: list[str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The images' captions and splits. Rows only pick among `names`, so none can reach outside the folder."""
    base = portable(root.absolute().as_posix())
    known = {posixpath.normpath(f"{base}/{portable(name)}"): name for name in names}
    folders = sorted({top, *(root / parent for name in names for parent in Path(name).parents)})
    captions: dict[str, list[str]] = {}
    splits: dict[str, str] = {}
    for table in (table for folder in folders for table in _tables(folder)):
        strays, here = [], portable(table.parent.absolute().as_posix())
        for row in read_table(table, COLUMNS, ["split"]):
            file = posixpath.normpath(posixpath.join(here, portable(row["file"]).replace("\\", "/")))
            if file in known:
                splits[known[file]] = row["split"]
                own = captions.setdefault(known[file], [])
                own += [row["caption"]] * (row["caption"] not in ("", *own))
            elif top == root or not Path(file).is_file():  # Otherwise it is of another split.
                strays.append(row["file"])
        if strays:
            warn(f"{len(strays):,} rows of {table} name no image in its folder: {first_few(strays)}")
    return captions, splits


def _tables(folder: Path) -> Iterator[Path]:
    wanted = [f"metadata{suffix}" for suffix in TABLES]
    return iter(sorted(Path(entry.path) for entry in entries(folder) if entry.name.lower() in wanted))
