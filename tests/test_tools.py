"""The benchmarks measure what they say. No time is asserted."""

import json
import runpy
import sys

import pytest

from support import ROOT


@pytest.fixture
def tool(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "tools")
        monkeypatch.setenv("XDG_CACHE_HOME", "")  # The tool moves it, and this puts it back.
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as exit_:
            runpy.run_path(str(ROOT / "tools" / name), run_name="__main__")
        output = capsys.readouterr()
        assert not exit_.value.code, output.err
        return [json.loads(line) for line in output.out.splitlines()]

    return run


@pytest.mark.parametrize("task", ["imagenet", "t2i", "world"])
def test_the_trainer_has_the_gradient_of_the_plain_algorithm(tool, task):
    first, second = tool("benchmark_update.py", "--task", task, "--recipe=tiny", "--updates=1")
    assert first["stage"] == "pretrain" and {"generator", "optimiser"} <= first["phases"].keys()
    assert second["gradient_error"] < 5e-3
