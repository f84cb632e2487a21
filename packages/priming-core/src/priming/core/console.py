"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
LOG_SECONDS = 30
"""Where there is no terminal to draw a bar on, a line is printed this often."""


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """File and class names may hold escape codes, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def first_few(names: list[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12)


def say(text: str, style: str | None = None) -> None:
    """Print once, however many processes there are."""
    if _leads():
        console.print(printable(text), style=style)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar with the time left. Yields `advance(count=1, note="")`."""
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    note_column = TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, note_column, console=console, disable=not (console.is_terminal and _leads())
    ) as bar:
        task, logged = bar.add_task("", total=total, completed=done), time.monotonic()

        def advance(count: int = 1, note: str = "") -> None:
            nonlocal logged
            bar.update(task, advance=count, description=note)
            if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
                state, logged = bar.tasks[0], time.monotonic()
                left = timedelta(seconds=state.time_remaining or 0)
                say(f"{label} {int(state.completed)}/{total}, {left} left  {note}".rstrip())

        yield advance
