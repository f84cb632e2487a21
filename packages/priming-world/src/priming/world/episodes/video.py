"""Frames from video files. decord can hang or crash on a damaged one, so it runs in processes of its own."""

import atexit
import json
import math
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from priming.core.errors import UserError
from priming.world.episodes.source import MAX_FRAME, Damaged, check_size, stamp

PATIENCE = 60.0
"""Seconds that one frame may take."""
_IDLE: list["Decoder"] = []


class Decoder:
    COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("decoder.py")))

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(self.COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout
        if error := json.loads(self.answers.readline() or '{"error": "it ended"}').get("error"):
            self.close()
            raise UserError(f"decord does not start ({error}). Install decord2, and not decord beside it.")

    def frames(self, path: Path, start: int, count: int | None) -> Iterator[np.ndarray]:
        self.requests.write(json.dumps([str(path), stamp(path), start, count]).encode() + b"\n")
        self.requests.flush()
        while (frame := self._next()) is not None:
            yield frame

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()

    def _next(self) -> np.ndarray | None:
        watchdog = threading.Timer(PATIENCE, self.process.kill)
        watchdog.start()
        try:
            answer = json.loads(self.answers.readline())
            if "shape" in answer:
                check_size("a frame of its video", math.prod(answer["shape"][:2]), MAX_FRAME, "pixels")
                pixels = self.answers.read(math.prod(answer["shape"]))
                return np.frombuffer(pixels, np.uint8).reshape(answer["shape"])
        except ValueError:
            raise Damaged(f"its video crashed the decoder, or gave no frame for {PATIENCE:g} s") from None
        finally:
            watchdog.cancel()
        if "error" in answer:
            raise Damaged(f"its video cannot be decoded ({' '.join(answer['error'].split())[-120:]})")
        return None


def read_video(path: Path, start: int = 0, count: int | None = None) -> Iterator[np.ndarray]:
    """Up to `count` frames from frame `start` on, by index and not by time."""
    if not path.is_file():
        raise Damaged(f"its video {path.name} is missing")
    try:
        decoder = _IDLE.pop()
    except IndexError:
        decoder = Decoder()
    try:
        yield from decoder.frames(path.absolute(), start, count)
    except BaseException:  # Also if the caller stops early, which leaves frames in the pipe.
        decoder.close()
        raise
    _IDLE.append(decoder)


@atexit.register
def close_decoders() -> None:
    while _IDLE:
        _IDLE.pop().close()
