"""Finding out which of the user's functions a worker thread is in, at no cost to that thread."""

import asyncio
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from iceflow.runtime.actors.program import Fused

_NOT_THE_USERS = sys.stdlib_module_names | {"iceflow"}


class UserCall(NamedTuple):
    """What a worker is doing at one moment."""

    identity: object = None  # stays the same for as long as one call of the user's code lasts
    fused_step: str | None = None  # None in the actor's own callbacks, and in the commit
    place: str = ""  # the line of the user's code that runs, if one does


def call_in_thread(name: str) -> UserCall:
    """Look at the stack of the newest thread of this name."""
    thread = next((thread for thread in reversed(threading.enumerate()) if thread.name == name), None)
    frames = _stack(sys._current_frames().get(thread.ident or 0) if thread else None)
    users = [frame for frame in (*frames, *_suspended(frames)) if _package(frame) not in _NOT_THE_USERS]
    if not users:
        return UserCall(None, _fused_step(frames))
    place = f"{users[-1].f_code.co_name}, at {users[-1].f_code.co_filename}:{users[-1].f_lineno}"
    return UserCall(users[0], _fused_step(frames), place)


def fused_step_of_caller() -> str | None:
    return _fused_step(_stack(sys._getframe()))


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Return the frames of a stack, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _suspended(frames: list[FrameType]) -> Iterator[FrameType]:
    """Yield the frames of a waiting `async def`. They are not on the stack, but the thread's event loop has them."""
    for frame in frames:
        if frame.f_code is asyncio.BaseEventLoop.run_until_complete.__code__:
            task = frame.f_locals["future"]
            coroutine: Any = task.get_coro() if isinstance(task, asyncio.Task) else None
            while (waiting := getattr(coroutine, "cr_frame", None)) is not None:
                yield waiting
                coroutine = coroutine.cr_await


def _fused_step(frames: list[FrameType]) -> str | None:
    """Return the name of the fused step that is running. The engine's frames hold it in a variable named `step`."""
    steps = (frame.f_locals.get("step") for frame in reversed(frames) if _package(frame) == "iceflow")
    return next((step.step for step in steps if isinstance(step, Fused)), None)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
