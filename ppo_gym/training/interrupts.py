"""Holds back Ctrl-C and SIGTERM while stopping would leave the weights in mid-update."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ppo_gym.compute import ranks

Handler = Callable[[int, FrameType | None], object] | int | None


class Interrupts:
    """Both signals become a `KeyboardInterrupt`: at once if that is safe or if it is the second,
    and otherwise at the next `check`."""

    def __init__(self, is_safe: Callable[[], bool]) -> None:
        self._is_safe = is_safe
        self._pending = self.stopped_together = False
        self._previous: dict[int, Handler] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # A handler of the script's own stays in charge.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """If one rank has had a signal, all stop here."""
        if any(ranks.all_gather(self._pending)):
            self.stopped_together = True
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        if self._pending and number == signal.SIGTERM:  # the run is already on its way out
            return
        impatient = self._pending
        self._pending = True
        if impatient or (ranks.world_size() == 1 and self._is_safe()):
            raise KeyboardInterrupt
        if number == signal.SIGINT and sys.stderr.isatty():
            print("\nStopping after this update. Ctrl-C again to lose it.", file=sys.stderr)
