"""Text files as people save them: lines, CSV and JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from priming.core.errors import UserError

Columns = Mapping[str, Sequence[str]]
"""The names that each wanted column may have in a file, best first."""
TABLES = (".csv", ".tsv", ".jsonl")
CAPTION = ("caption", "text", "prompt")
MAX_CAPTION = 100_000
"""Characters in a caption or a prompt. It is under the limit that `csv` sets on a cell."""
MAX_CAPTION_BYTES = 4 * MAX_CAPTION + 8
"""No file of one caption is larger: a character takes up to 4 bytes, and there may be a BOM and a newline."""


def check_length(text: str, what: object) -> str:
    if len(text) > MAX_CAPTION:
        raise _too_long(what)
    return text


def as_text(content: bytes, name: object) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f'{name} is not UTF-8 text. Save it as UTF-8 (from a spreadsheet, "CSV UTF-8").')
    return re.sub(r"\r\n?", "\n", text)


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    return as_text(path.read_bytes(), path)


def read_caption(path: Path) -> str:
    if path.stat().st_size > MAX_CAPTION_BYTES:
        raise _too_long(path)
    return check_length(read_text(path).strip(), path)


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, and the number of its line."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
        except (ValueError, RecursionError) as error:
            hint = r" Write a path's \ as \\ or /." if "escape" in str(error) else ""
            raise UserError(f"Line {number} of {path} is not a whole JSON object ({error}).{hint}") from None
        if not isinstance(record, dict):
            raise UserError(f"Line {number} of {path} must be a JSON object, in braces.")
        yield number, record


def read_table(path: Path, columns: Columns, optional: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """The wanted columns of each row of a CSV or JSON-lines file, as trimmed text."""
    for number, row in read_json_lines(path) if path.suffix.lower() == ".jsonl" else _read_csv(path, columns):
        cells = {_plain(name): value for name, value in row.items()}
        found = {name: str(cells.get(name) or "").strip() for name in optional}
        for column, names in columns.items():
            if (name := next((name for name in names if name in cells), None)) is None:
                raise UserError(f"Line {number} of {path} has no {' or '.join(names)}.")
            if isinstance(cells[name], list | dict | bool):
                raise UserError(f"In line {number} of {path}, {name} must be one text.")
            found[column] = "" if cells[name] is None else str(cells[name]).strip()
            check_length(found[column], f"In line {number} of {path}, {name}")
        yield found


def read_prompts(path: Path) -> list[str]:
    """One to a line, or a table's column."""
    path = path.expanduser()
    if path.suffix.lower() == ".json":
        raise UserError(f"{path}: give prompts one to a line, or as a {', '.join(TABLES)} file.")
    if path.suffix.lower() in TABLES:
        lines = [row["prompt"] for row in read_table(path, {"prompt": CAPTION[::-1]})]
    else:
        lines = read_text(path).split("\n")
        for number, line in enumerate(lines, 1):
            check_length(line.strip(), f"Line {number} of {path}")
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"There are no prompts in {path}.")
    return prompts


def _too_long(what: object, advice: str = "") -> UserError:
    return UserError(f"{what} is over the limit of {MAX_CAPTION:,} characters for one text.{advice}")


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _read_csv(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(read_text(path))
    reader, above = None, 0
    try:
        above, delimiter, header = _find_header(path, lines, columns)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            line = above + reader.line_num
            if any(cell.strip() for cell in row[len(header) :]):
                raise UserError(
                    f"Line {line} of {path} has {len(row)} cells, and the header has {len(header)}. "
                    f"Put double quotes round any text that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in row) and [_plain(cell) for cell in row[: len(header)]] != header:
                yield line, dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        line = above + (reader.line_num if reader else 0)
        if "field limit" in str(error):
            where = f"line {line} of {path}" if line else f"the top of {path}"
            raise _too_long(f"A cell at {where}", " Look for a quote that is never closed.") from None
        raise UserError(f"{path} is not valid CSV at line {line} ({error}). Check its quotes.") from None


def _find_header(path: Path, lines: Iterator[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Its line, delimiter and names. A spreadsheet may have a title above it, and semicolons or tabs."""
    for number, line in zip(range(1, 21), lines, strict=False):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            header = [_plain(x) for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            while header and not header[-1]:
                header.pop()
            if all(set(names) & set(header) for names in columns.values()):
                if twice := [n for names in columns.values() for n in names if header.count(n) > 1]:
                    raise UserError(f"{path} has more than one column called {twice[0]}.")
                return number, delimiter, header
    wanted = "; ".join(" or ".join(names) for names in columns.values())
    raise UserError(f"{path} needs a header row with these columns: {wanted}.")
