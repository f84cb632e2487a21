"""A folder of images, with their captions in `.txt` files or in a table."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from priming.core.console import warn
from priming.core.data.folders import choose_split, entries, image_names, portable
from priming.core.data.image_cache import cache_images
from priming.core.errors import UserError
from priming.t2i.data.pairs import LAYOUTS, Pairs, caption_key, digest
from priming.t2i.tables import CAPTION, TABLES, read_table, read_text

COLUMNS = {"file": ("file_name", "filename", "file", "image", "image_path", "path"), "caption": CAPTION}


class Folder(Pairs):
    """An image may have several captions, and is then in several pairs. `decode` must come before `image`."""

    def __init__(self, path: Path, held_out: bool) -> None:
        self.root, self.held_out = choose_split(path, held_out)
        self.name, self.fingerprint = str(self.root), ""
        if not (names := list(image_names(self.root))):
            raise UserError(f"There are no images or .tar shards in {self.root}. {LAYOUTS}")
        captions = _from_tables(path, self.root, names)
        found = {name: captions.get(name) or _beside(self.root / name) for name in names}
        self.files = [name for name in names if found[name]]
        if not self.files:
            raise UserError(f"None of the {len(names):,} images in {self.root} has a caption. {LAYOUTS}")
        if bare := [name for name in names if not found[name]]:
            warn(f"{len(bare):,} of {len(names):,} images have no caption, and are left out: {_some(bare)}")
        self.captions = [caption for name in self.files for caption in found[name]]
        self.owners = np.arange(len(self.files)).repeat([len(found[name]) for name in self.files])
        self.keys = np.array([caption_key(caption) for caption in self.captions], np.uint64)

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


def _beside(image: Path) -> list[str]:
    """From `photo.txt` or `photo.jpg.txt`."""
    files = [file for end in (".txt", ".TXT") for file in (Path(f"{image}{end}"), image.with_suffix(end))]
    caption = next((read_text(file).strip() for file in files if file.is_file()), "")
    return [caption] if caption else []


def _from_tables(top: Path, root: Path, names: list[str]) -> dict[str, list[str]]:
    """Rows only pick among the images that were listed, so a table cannot reach outside the folder."""
    base = portable(root.absolute().as_posix())
    known = {posixpath.normpath(f"{base}/{portable(name)}"): name for name in names}
    folders = sorted({top, *(root / parent for name in names for parent in Path(name).parents)})
    captions: dict[str, list[str]] = {}
    for table in (table for folder in folders for table in _tables(folder)):
        strays, here = [], portable(table.parent.absolute().as_posix())
        for row in read_table(table, COLUMNS):
            file = posixpath.normpath(posixpath.join(here, portable(row["file"]).replace("\\", "/")))
            if file in known:
                own = captions.setdefault(known[file], [])
                own += [row["caption"]] * (row["caption"] not in ("", *own))
            elif top == root or not Path(file).is_file():  # Otherwise it is of another split.
                strays.append(row["file"])
        if strays:
            warn(f"{len(strays):,} rows of {table} name no image in its folder: {_some(strays)}")
    return captions


def _tables(folder: Path) -> Iterator[Path]:
    wanted = [f"metadata{suffix}" for suffix in TABLES]
    return iter(sorted(Path(entry.path) for entry in entries(folder) if entry.name.lower() in wanted))


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
