"""`priming motion`. This file must not import torch, or `priming --help` would be slow."""

from pathlib import Path

from priming.core.commands import task_app

app = task_app("priming_motion.task:MotionTask", Path(__file__).parent / "recipes", "Sequences of actions.")
