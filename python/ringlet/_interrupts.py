"""Tells when Ctrl-C cannot get through to the main thread.

torch waits for a future in C++, as in DDP's backward pass, and looks for no signal there. The
only way to end that wait is to fail the future.
"""

import signal
import sys
import threading

from ringlet import _core


class InterruptMonitor:
    """Polled by another thread while futures are pending."""

    def __init__(self) -> None:
        self._place: object = None
        self._count = 0
        self._is_owed = False

    def is_main_thread_stuck(self) -> bool:
        """Whether it stayed at one instruction from before a Ctrl-C until a poll after it."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return False
        count = _core.count_interrupts()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        place = frame and (id(frame), frame.f_lasti)
        has_stayed = place == self._place
        is_stuck = has_stayed and self._is_owed
        self._is_owed = has_stayed and count != self._count
        self._place, self._count = place, count
        return is_stuck
