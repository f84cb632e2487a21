"""The quick part of the fault drill. It forks, so it runs in a process where torch has no threads yet."""

import json
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the drill needs Linux")
def test_training_comes_through_faults():
    command = [sys.executable, ROOT / "tools/drill.py", "--quick", "--seed=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    found = {line["fault"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert len(found) == 6 and all(line["passed"] for line in found.values())
    assert found["kills"]["kills"] == 8
