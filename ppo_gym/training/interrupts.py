"""Holds back Ctrl-C and SIGTERM while stopping would leave the weights in mid-update."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ppo_gym.distributed import ranks

Handler = Callable[[int, FrameType | None], object] | int | None

_PATIENCE = 5.0  # seconds between a signal and each reminder of it


class Interrupts:
    """Both signals become a `KeyboardInterrupt`: at once if that is safe or if it is the second,
    and otherwise at the next `check`. Several ranks prefer to stop together, at a `check`.

    A user's code may hang before that, or in its own clean-up. So the signal is repeated until the
    run has stopped, and if that code swallows SIGTERM every time, `give_up` ends the process.
    """

    def __init__(self, is_safe: Callable[[], bool], give_up: Callable[[], None]) -> None:
        self._is_safe, self._give_up = is_safe, give_up
        self._pending: int | None = None  # the first signal
        self._times_raised = 0
        self.stopped_together = False
        self._previous: dict[int, Handler] = {}
        self._is_over, self._is_overdue = threading.Event(), False
        self._reminder = threading.Thread(target=self._remind, daemon=True)

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # A handler of the script's own stays in charge.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)

    def close(self) -> None:
        self._is_over.set()
        if self._reminder.is_alive():
            self._reminder.join()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """If one rank has had a signal, all stop here."""
        if any(ranks.all_gather(self._pending is not None)):
            self.stopped_together = True
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        is_first = self._pending is None
        if is_first:
            self._pending = number
            if signal.SIGTERM in self._previous and os.name == "posix":  # Windows would kill
                self._reminder.start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        is_reminder, self._is_overdue = self._is_overdue, False
        if (is_reminder or (is_first and ranks.world_size() == 1)) and self._is_safe():
            self._times_raised += 1
            if self._times_raised > 2 and self._pending == signal.SIGTERM:
                self._give_up()
            raise KeyboardInterrupt
        if number == signal.SIGINT and sys.stderr.isatty():
            print("\nStopping after this update. Ctrl-C again to lose it.", file=sys.stderr)

    def _remind(self) -> None:
        while not self._is_over.wait(_PATIENCE):
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
