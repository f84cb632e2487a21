"""The `priming` command: one group of verbs for each installed task. Nothing here imports torch."""

import os
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import typer

from priming.core.console import console, printable
from priming.core.errors import UserError

TASKS = ("imagenet", "t2i", "world")
"""The tasks in Priming's own repository."""


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Train one-step generators: reconstruction, then distribution matching.")(lambda: None)
    entries = {entry.name: entry for entry in entry_points(group="priming.tasks")}
    for name in sorted({*entries, *TASKS}):
        if name not in entries:
            _add_refusal(app, name, "Not installed.", _how_to_install(name))
            continue
        try:
            app.add_typer(_load(entries[name]), name=name)
        # Anyone may add a task, and one fault must not take the others down.
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {error}"
            message = f"The task {name} cannot be loaded from {entries[name].value}. {reason}"
            _add_refusal(app, name, "Cannot be loaded. Run it to see why.", message)
    return app


def _load(entry: EntryPoint) -> typer.Typer:
    verbs = entry.load()
    if not isinstance(verbs, typer.Typer):
        raise TypeError(f"expected a typer.Typer, not {type(verbs).__name__}")
    typer.main.get_group(verbs)  # Typer would otherwise find a bad signature while it builds every task.
    return verbs


def _how_to_install(name: str) -> str:
    """By path: to pip, a bare name means whoever holds that name on an index."""
    return (
        f"The task {name} is not installed. Priming is on no package index, so in a clone of its repository "
        f"run:\n  pip install ./packages/priming-core ./packages/priming-{name}"
    )


def _add_refusal(app: typer.Typer, name: str, summary: str, message: str) -> None:
    """A command that gives `message` as an error, whatever follows its name."""
    anything = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(name, help=summary, add_help_option=False, context_settings=anything)
    def refuse() -> None:
        raise UserError(message)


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
