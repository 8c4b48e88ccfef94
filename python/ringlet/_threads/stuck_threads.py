"""Threads that an abort does not reach, since they are busy or blocked outside any collective."""

import ctypes
import sys
import threading
import traceback
from types import FrameType

_SHOWN_FRAMES = 8


def _frames(thread: threading.Thread) -> list[tuple[FrameType, int]]:
    """The innermost comes first."""
    frame = sys._current_frames().get(thread.ident or 0)
    return list(traceback.walk_stack(frame)) if frame else []


def stack_of(thread: threading.Thread) -> str:
    frames = [entry for entry in _frames(thread) if not _is_plumbing(entry[0])]
    return "".join(traceback.StackSummary.extract(frames[:_SHOWN_FRAMES][::-1]).format()).rstrip()


def _is_plumbing(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("ringlet.") or module == "threading"


def is_importing(thread: threading.Thread) -> bool:
    """An import that is cut short may leave a package broken for the rest of the process."""
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in _frames(thread))


def stop(thread: threading.Thread) -> None:
    """Raise `SystemExit` in `thread` as soon as it next runs Python code."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
