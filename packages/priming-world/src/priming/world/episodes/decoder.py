"""The process in which decord runs. It answers each line of JSON with a line and the pixels of each frame."""

import json
import os
import signal
import sys
from functools import lru_cache
from typing import Any, BinaryIO


@lru_cache(maxsize=1)
def _open(path: str, stamp: str) -> Any:
    """Opening scans the whole file, which in LeRobot v3 holds many episodes."""
    from decord import VideoReader

    return VideoReader(path, num_threads=1)


def _say(out: BinaryIO, message: dict[str, Any], pixels: bytes = b"") -> None:
    out.write(json.dumps(message).encode() + b"\n" + pixels)
    out.flush()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this ends.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get among the frames.
    try:
        import decord  # noqa: F401
    except Exception as error:
        return _say(out, {"error": repr(error)})
    _say(out, {})
    for line in sys.stdin.buffer:
        path, stamp, start, count = json.loads(line)
        try:
            reader = _open(path, stamp)
            for index in range(start, len(reader) if count is None else min(start + count, len(reader))):
                frame = (reader[index] if index == start else reader.next()).asnumpy()
                height, width = frame.shape[:2]
                # At some small widths, decord2 leaves each row's padding in and counts it as channels.
                _say(out, {"shape": [height, width, 3]}, frame.reshape(height, -1)[:, : 3 * width].tobytes())
            _say(out, {})
        except Exception as error:
            _open.cache_clear()
            _say(out, {"error": str(error)})


if __name__ == "__main__":
    serve()
