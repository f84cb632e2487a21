"""Stopping between updates when asked to."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

ECHO_SECONDS = 1
"""torchrun passes on a Ctrl-C that its processes have already had. Only a later one is the user's second."""


class Interrupted(Exception):
    """Training was stopped by a signal, and has saved."""

    def __init__(self, received: list[int]) -> None:
        self.number = received[0] if received else signal.SIGTERM  # Another process may have had it.
        super().__init__(f"Stopped by {signal.Signals(self.number).name}.")


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list instead of dying. A second Ctrl-C interrupts at once."""
    received: list[int] = []
    first = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first
        if not received:
            first = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - first > ECHO_SECONDS:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
