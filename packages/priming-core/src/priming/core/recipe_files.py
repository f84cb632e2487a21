"""Recipes as TOML: finding them, extending them, overriding them and checking them."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from priming.core.errors import UserError

Table = dict[str, Any]
Checked = TypeVar("Checked", bound=BaseModel)
PATH_KEYS = ("path", "cache", "init", "pretrained", "stats")
"""Settings whose text is a path. In a file it is relative to that file, and in `--set` to the shell."""
MAX_BYTES = 2**20
BACKSLASH = r"In double quotes, \ starts an escape. Put a Windows path in single quotes: 'C:\data\train'."


def recipe_names(folder: Path) -> list[str]:
    """A task's recipes. A file whose name starts with `_` is only a base for others."""
    return sorted(path.stem for path in folder.glob("[!_]*.toml"))


def read_recipe(name: str | Path, folder: Path, base: Path = Path(), seen: tuple[Path, ...] = ()) -> Table:
    """The table of a recipe in `folder` or of a file under `base`, laid over the one that it `extends`."""
    packaged = {path.stem: path for path in folder.glob("*.toml")}
    path = packaged.get(str(name), base / Path(name).expanduser()).resolve()
    if not path.is_file():
        names = ", ".join(recipe_names(folder))
        raise UserError(f"There is no recipe {str(name)!r}. Give a TOML file, or one of: {names}.")
    if path in seen:
        raise UserError(f"The recipe {path} extends itself.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is not a recipe: it is over the limit of {MAX_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeDecodeError:
        raise UserError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The recipe {path} is not valid TOML: {error}.{_hint(text, error)}") from None
    _check_escapes(table, f"In the recipe {path}")
    table = _anchor(table, path.parent)
    if "extends" not in table:
        return table
    return _merge(read_recipe(str(table.pop("extends")), folder, path.parent, (*seen, path)), table)


def override(table: Table, assignments: Iterable[str]) -> Table:
    """Apply `KEY=VALUE` assignments. A value is read as TOML, or failing that as text."""
    # A new kind empties its table, so kinds come before the settings that belong to them.
    for assignment in sorted(assignments, key=lambda a: not a.partition("=")[0].strip().endswith(".kind")):
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UserError(f"--set takes KEY=VALUE, such as posttrain.steps=2000, not {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            if re.match(r'([\[{].*)?"[^"]*\\', text):
                raise UserError(f"--set {assignment} is not valid TOML. {BACKSLASH}") from None
            value = {"True": True, "False": False}.get(text, text)
        _check_escapes(value, "In --set", key)
        table = assign(table, key, value)
    return table


def assign(table: Table, key: str, value: Any) -> Table:
    """A copy of `table` with a dotted key set. A number in the key picks an item of a list."""

    def put(old: Any, parts: list[str]) -> Any:
        if not parts:
            name = "options" if ".options." in key else key.rpartition(".")[2]
            return _merge(old, _anchor(value, Path(), name))
        part, rest = parts[0], parts[1:]
        if isinstance(old, list):
            if not part.isdecimal() or int(part) >= len(old):
                raise UserError(f"In {key}, {part!r} must be a list position from 0 to {len(old) - 1}.")
            return [put(item, rest) if i == int(part) else item for i, item in enumerate(old)]
        old = old if isinstance(old, dict) else {}
        return (
            {**old, part: put(old.get(part), rest)} if rest else _merge(old, {part: put(old.get(part), [])})
        )

    return put(table, key.split("."))


def validate(table: Table, schema: type[Checked]) -> Checked:
    """Check a table, and name each setting at fault."""
    try:
        return schema.model_validate(table)
    except ValidationError as invalid:
        errors = invalid.errors()
    # A misspelt key also leaves the right one missing, and a faulty item leaves its list short.
    errors = [e for e in errors if e["type"] == "extra_forbidden"] or errors
    errors = [e for e in errors if e["type"] != "too_short"] or errors
    lines = []
    for error in errors:
        key = ".".join(_key_parts(table, error["loc"], error["type"] == "missing"))
        if error["type"] == "extra_forbidden":
            close = _suggest(key, table, schema)
            lines.append(f"There is no setting {key}." + (f" Did you mean {close}?" if close else ""))
        elif error["type"] == "value_error":
            lines.append(f"{key or 'In the recipe'}: {error['msg'].removeprefix('Value error, ')}.")
        elif error["type"] == "missing":
            lines.append(f'The recipe lacks {key}. Set it, or start the file with: extends = "small"')
        else:
            lines.append(f"{key} = {error['input']!r}: {error['msg']}.")
    raise UserError("\n".join(lines))


def flatten(table: Table, prefix: str = "") -> Table:
    """One level, with dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def without_paths(value: Any, in_options: bool = False) -> Any:
    """A table that names no folder of this machine. Of a weights file, the name stays.

    Any of a plug-in's options may be a path, so each text there loses what comes before its last slash.
    """
    if isinstance(value, list):
        return [without_paths(item, in_options) for item in value]
    if not isinstance(value, dict):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1] if in_options and isinstance(value, str) else value
    paths = {key for key, item in value.items() if _is_path(key, item) and not in_options}
    return {
        key: Path(item).name if key in paths else without_paths(item, in_options or key == "options")
        for key, item in value.items()
        if key not in paths or key == "pretrained"
    }


def _hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The cause, if the line at fault shows one of the usual ones."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if re.search(r'"[^"]*\\', line):
        return f" {BACKSLASH}"
    if re.search("[\u2018\u2019\u201c-\u201e]", line):
        return " That line has curly quotes. Use straight ones."
    if unseen := re.search("[\xa0\u200b\u202f\u3000\ufeff]", line):
        return f" That line has the invisible character U+{ord(unseen[0]):04X}. Type it again."
    if re.search(r"=\s*-?\d+,\d", line):
        return " Write numbers with a decimal point and no commas, such as 0.5 or 10000."
    return ""


def _check_escapes(value: Any, where: str, key: str = "") -> None:
    r"""`"D:\train"` is valid TOML, with a tab in it. Only a description may hold such characters."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_escapes(item, where, f"{key}.{name}".lstrip("."))
    elif isinstance(value, str) and key != "description" and (found := re.search(r"[\x00-\x1f]", value)):
        raise UserError(f"{where}, {key} holds the control character {found[0]!r}. {BACKSLASH}")


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and (key in PATH_KEYS or value.startswith("local-dir:"))


def _merge(old: Any, new: Any) -> Any:
    """Tables are merged, unless they are of different kinds. Everything else is replaced."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if "kind" in old and new.get("kind", old["kind"]) != old["kind"]:
        return new
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def _anchor(value: Any, base: Path, key: str = "") -> Any:
    if key == "options":  # A plug-in's own, whatever they are called.
        return value
    if isinstance(value, dict):
        return {name: _anchor(item, base, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor(item, base) for item in value]
    if key in PATH_KEYS and isinstance(value, str):
        # A link keeps its name, since the hub's cache links to files that have no suffix.
        path = base / Path(value).expanduser()
        return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
    return value


def _key_parts(value: Any, location: tuple[Any, ...], missing: bool) -> Iterator[str]:
    """pydantic's location of an error, without the names of union members that it puts between the keys."""
    for index, part in enumerate(location):
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            value = value[part]
            yield str(part)
        elif missing and index == len(location) - 1:
            yield str(part)


def _suggest(key: str, table: Table, schema: type[BaseModel]) -> str | None:
    """The closest key: one that a recipe sets, or any known name in the same place."""
    described = schema.model_json_schema()
    prefix, dot, name = key.rpartition(".")
    names = {n for part in (described, *described["$defs"].values()) for n in part.get("properties", ())}
    near = [prefix + dot + n for n in difflib.get_close_matches(name, names - {name}, 1, 0.75)]
    return next(iter(near + [k for k in flatten(table) if k != key and k.endswith(f".{name}")]), None)
