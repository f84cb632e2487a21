"""The `priming` command: one group of verbs for each installed task. Nothing here imports torch."""

import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import typer

from priming.core.console import console, printable, warn
from priming.core.errors import UserError


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Train one-step generators: reconstruction, then distribution matching.")(lambda: None)
    for entry in sorted(entry_points(group="priming.tasks"), key=lambda entry: entry.name):
        try:
            app.add_typer(entry.load(), name=entry.name)
        except Exception as error:  # Anyone may add a task, and one fault must not take the others down.
            warn(f"The task {entry.name} cannot be loaded: {error!r}")
    return app


def use_huge_pages() -> None:
    """Large CPU tensors otherwise spend their time in page faults. PyTorch reads this at its first tensor."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def main() -> None:
    use_huge_pages()
    try:
        build_app()(prog_name="priming")
    except (UserError, OSError) as error:
        console.print(printable(f"Error: {error}"), style="red")
        sys.exit(1)
