"""Monitors each line and call of a trace with `sys.monitoring`, and reports what it is about to read to `Reach`."""

import enum
import functools
import gc
import importlib.util
import os
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinygrad_lite.compiler.trace.number import Number
from tinygrad_lite.errors import Line, TraceError
from tinygrad_lite.jit import trust
from tinygrad_lite.jit.bytecode import Access, Use, accesses, literal_argument
from tinygrad_lite.jit.guard import MISSING, Guard
from tinygrad_lite.jit.reach import Reach

_monitoring, _events = sys.monitoring, sys.monitoring.events
_SEEDED = random.Random, np.random.default_rng, np.random.RandomState


class TypeCallError(TraceError):
    """`type()` is given a traced number. Unlike `isinstance`, it cannot be made to see a float."""


class _Frame(enum.Enum):
    """How the lines of a frame of untrusted code are handled."""

    FOLLOWED = enum.auto()
    IGNORED = enum.auto()  # It was called by trusted code, or the trace is opaque already.
    MUTED = enum.auto()  # It prints, logs or imports. Its callees are muted too.


class Observer:
    """Records in a guard the Python values that this thread reads during one call.

    It raises `TraceError` before a clock is read or an iterator advanced. With `is_strict`, it does so before anything
    opaque is used, so that the call can be undone in full.
    """

    def __init__(self, guard: Guard, is_strict: bool = False) -> None:
        self.guard, self.thread = guard, threading.get_ident()
        self.reach = Reach(guard, is_strict)
        self.error: TraceError | None = None
        self._frames: dict[int, _Frame] = {}
        self._lines: dict[int, dict[int, list[Access]]] = {}
        self._nested: set[int] = set()  # The code of functions that the trace may have made itself.
        self._output_calls: set[tuple[int, int]] = set()

    def run[Result](self, function: Callable[[], Result], roots: Iterable[Any]) -> Result:
        """Call a function under observation. `roots` are the values that it can reach from the start."""
        for root in roots:
            self.reach.escape(getattr(root, "__name__", type(root).__name__), root)
        self.dispatch(lambda _: None)
        try:
            try:
                _monitor.add(self)
                result = function()
            finally:
                _monitor.remove(self)
        finally:
            _monitor.remove(self)  # Again, since Ctrl-C may have come during the first try.
            self.reach.close()
            self.guard.close()
        if self.error is not None:  # The traced code has caught it.
            raise self.error
        return result

    def dispatch(self, event: Callable[..., None], *details: Any) -> None:
        """Call one of the event handlers below, and then guard every value that has escaped."""
        try:
            event(self, *details)
            self.reach.visit_escaped()
        except TraceError as error:
            self.error = self.error or error
            raise

    def on_start(self, frame: types.FrameType) -> None:
        code, is_trusted = frame.f_code, _is_trusted(frame)
        state = self._frames[id(frame)] = _Frame.IGNORED if is_trusted else self._classify(frame)
        if state is _Frame.FOLLOWED or is_trusted:
            self.reach.start(code)
        if state is not _Frame.FOLLOWED or id(code) in self._lines:
            return
        _monitor.follow(code)
        self._lines[id(code)] = accesses(code)
        self.guard.code.append(code)
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        if not self._is_expected(code) and set(code.co_freevars) - {"__class__"}:
            # The function was not reached by a known path, so its closure cannot be guarded.
            self.reach.mark_opaque(code.co_qualname)

    def on_line(self, frame: types.FrameType, number: int) -> None:
        if self._frames.get(id(frame)) is _Frame.FOLLOWED:
            if trust.is_installed(frame.f_globals):  # Its internal names would mean nothing to a user.
                self.guard.package = self.guard.package or str(frame.f_globals.get("__name__")).partition(".")[0]
            elif frame.f_code.co_filename != "<string>" or not self.guard.line:  # `dataclass` writes such code.
                self.guard.line, self.guard.package = Line(frame.f_code.co_filename, number), None
                self.guard.line_counts[self.guard.line] += 1
            for access in self._lines.get(id(frame.f_code), {}).get(number, ()):
                self._follow(frame, access)

    def on_call(self, frame: types.FrameType, offset: int, function: Any, first: Any) -> None:
        if self._frames.get(id(frame)) is not _Frame.FOLLOWED:
            return
        if type(function) in (types.MethodType, types.MethodWrapperType) or _is_bound(function):
            function, first = getattr(function, "__func__", function), function.__self__
        is_output = trust.is_output(function) or trust.is_output(first)
        (self._output_calls.add if is_output else self._output_calls.discard)((id(frame), offset))
        is_unseeded = any(function is each for each in _SEEDED) and (first is None or first is _monitoring.MISSING)
        if trust.is_clock(function) or is_unseeded:
            raise TraceError(
                "Compiled code cannot read a clock or make an unseeded generator. Pass the value as an argument, or "
                f"draw from tl.random.\n  at {self.guard.line}"
            )
        if function is type and type(first) is Number:
            raise TypeCallError(f"type() cannot tell what a traced number is. Use isinstance.\n  at {self.guard.line}")
        if type(function) in trust.ROUTINES and function.__name__ in trust.REFLECTIVE:
            self._reflect(function.__name__, first, literal_argument(frame.f_code, offset))

    def _classify(self, frame: types.FrameType) -> _Frame:
        caller = frame.f_back
        caller_state = None if caller is None or _is_trusted(caller) else self._frames.get(id(caller))
        is_import = str(frame.f_globals.get("__name__")).startswith("importlib.")
        if (
            is_import
            or caller_state is _Frame.MUTED
            or (caller_state and caller and (id(caller), caller.f_lasti) in self._output_calls)
        ):
            return _Frame.MUTED
        # All named tuples share their methods' code, so one of the user's must not make us follow our own.
        is_callback = self._is_expected(frame.f_code) and not frame.f_code.co_qualname.startswith("namedtuple.")
        is_wanted = caller_state is _Frame.FOLLOWED or is_callback
        if trust.is_installed(frame.f_globals) and (self.guard.opaque or not is_wanted):
            return _Frame.IGNORED
        return _Frame.FOLLOWED

    def _is_expected(self, code: types.CodeType) -> bool:
        return id(code) in self._nested or self.reach.has_function(code)

    def _follow(self, frame: types.FrameType, access: Access) -> None:
        scope, name, path = access
        if path and path[-1] is Use.LENGTH and "len" in frame.f_globals:
            path = path[:-1]
        if scope == "global":
            if self.reach.read_entry(name, frame.f_globals, name, path) is MISSING:
                self.reach.read_entry(name, frame.f_builtins, name, path)
        elif scope == "import":
            parts = importlib.util.resolve_name(name, frame.f_globals.get("__package__")).split(".")
            for count in range(len(parts)):
                self.reach.read_entry(parts[count], sys.modules, ".".join(parts[: count + 1]), ())
        elif scope == "computed":
            self.reach.read_computed(path)
        else:
            if scope == "free" and name in frame.f_code.co_freevars:
                self.reach.read_free(name, path)
            self.reach.read_local(frame.f_locals.get(name), path)

    def _reflect(self, function: str, target: Any, literal: str | None) -> None:
        if function.startswith("format"):  # A template such as "{0.rate}" names attributes.
            for name in re.findall(r"\.([^.\[}!:]+)", target) if isinstance(target, str) else ():
                self.reach.read_computed((name,))
        elif target is _monitoring.MISSING:
            self.reach.mark_opaque(function)
        else:
            self.reach.read_local(target, (literal if literal and function.endswith("attr") else Use.REFLECTION,))


class _Monitor:
    """Dispatches `sys.monitoring` events to the observers. Events and the GC switch are shared by all threads.

    Only starts are monitored everywhere. Instrumenting the lines of trusted code too would double the time of a trace.
    """

    def __init__(self) -> None:
        self._observers: tuple[Observer, ...] = ()
        self._lock = threading.RLock()
        self._followed: dict[int, types.CodeType] = {}
        self._collects = False

    def add(self, observer: Observer) -> None:
        with self._lock:
            self._set((*self._observers, observer))
            _monitoring.restart_events()
            # Another thread may run on without starting any function, and must be noticed all the same.
            others = sys._current_frames()
            del others[observer.thread]  # This frame would refer to itself, and keep its callers' variables alive.
            frames = list(others.values())
            for frame in frames:
                self.follow(frame.f_code)
                frames += [frame.f_back] if frame.f_back else []

    def follow(self, code: types.CodeType) -> None:
        """Monitor the lines and calls of some code too, until the last observer is removed."""
        with self._lock:
            self._followed[id(code)] = code
            _monitoring.set_local_events(self._tool, code, _events.LINE | _events.CALL)

    def remove(self, observer: Observer) -> None:
        with self._lock:
            self._set(tuple(each for each in self._observers if each is not observer))

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._observers:
            self._set(tuple(each for each in self._observers if each.thread == threading.get_ident()))

    @functools.cached_property
    def _tool(self) -> int:
        tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if _monitoring.get_tool(tool) is None)
        _monitoring.use_tool_id(tool, "tinygrad_lite")
        _monitoring.register_callback(tool, _events.PY_START, self._callback(Observer.on_start, 0))
        _monitoring.register_callback(tool, _events.LINE, self._callback(Observer.on_line, 1))
        _monitoring.register_callback(tool, _events.CALL, self._callback(Observer.on_call, 3))
        return tool

    def _set(self, observers: tuple[Observer, ...]) -> None:
        self._collects = self._collects if self._observers else gc.isenabled()
        self._observers = observers
        _monitoring.set_events(self._tool, _events.PY_START if observers else 0)
        while self._followed and not observers:
            _monitoring.set_local_events(self._tool, self._followed.popitem()[1], 0)
        # Finalizers and the collector's callbacks would look like part of the trace.
        (gc.enable if self._collects and not observers else gc.disable)()

    def _callback(self, handle: Callable[..., None], count: int) -> Callable[..., object]:
        def callback(_: types.CodeType, *details: Any) -> object:
            frame, thread = sys._getframe(1), threading.get_ident()
            is_trusted = _is_trusted(frame)
            # Only the first start of trusted code matters. But disabling an event does so for every thread.
            can_disable = is_trusted
            for observer in self._observers:
                if observer.thread != thread:
                    observer.guard.is_single_threaded = can_disable = False
                elif not (is_trusted and count):
                    observer.dispatch(handle, frame, *details[:count])
            return _monitoring.DISABLE if can_disable else None

        return callback


def _is_trusted(frame: types.FrameType) -> bool:
    return trust.is_trusted(frame.f_globals.get("__name__"))


def _is_bound(function: Any) -> bool:
    is_builtin = type(function) is types.BuiltinFunctionType
    return is_builtin and not isinstance(function.__self__, (types.ModuleType, types.NoneType))


_monitor = _Monitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_monitor.after_fork)
