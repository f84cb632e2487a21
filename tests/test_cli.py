"""The `priming` command with tasks that are missing or broken."""

import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest

from priming.core import cli
from support import ROOT

FAULTS = {
    "import no_such_library": "No module named 'no_such_library'",
    "def (": "SyntaxError",
    "raise SystemExit('no driver')": "no driver",
    "": "has no attribute 'app'",
    "app = 3": "expected a typer.Typer",
    "import typer\napp = typer.Typer()\n@app.command()\ndef train(x: 'Nil'): ...": "Nil",
}


@pytest.fixture
def installed(monkeypatch):
    def install(**modules):
        entries = [EntryPoint(name, f"{module}:app", "priming.tasks") for name, module in modules.items()]
        monkeypatch.setattr(cli, "entry_points", lambda group: entries)

    return install


@pytest.mark.parametrize("task", ["imagenet", "t2i", "world"])
@pytest.mark.parametrize("arguments", [[], ["--help"], ["train", "--recipe", "tiny"]])
def test_a_missing_task_is_installed_by_path(priming, installed, task, arguments):
    installed()
    paths = priming(task, *arguments, status=1).err.partition("pip install")[2].split()
    assert paths == ["./packages/priming-core", f"./packages/priming-{task}"]
    assert all((ROOT / path / "pyproject.toml").exists() for path in paths)


def test_an_unknown_task_gets_no_install_line(priming):
    assert "pip install" not in priming("wrold", status=2).err


@pytest.mark.parametrize(("source", "reason"), FAULTS.items())
def test_a_broken_task_leaves_the_others(priming, installed, tmp_path, monkeypatch, source, reason):
    module = f"plugin_{tmp_path.name}"
    (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    installed(broken=module, imagenet="priming.imagenet.cli")
    assert "train" in priming("imagenet", "--help").out
    assert "Cannot be loaded" in priming("--help").out
    assert reason in priming("broken", "train", "--recipe", "tiny", status=1).err


def test_the_command_starts_without_torch():
    code = "import sys, priming.core.cli as cli; cli.build_app(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
