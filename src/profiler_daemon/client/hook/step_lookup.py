"""Finding the module classes, functions and methods that `run --step NAME` names, as the job defines them."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from profiler_daemon.client.hook.call_watch import Listener, can_watch, is_watched, watch_function, watch_instances
from profiler_daemon.places import is_library

_MOST_FORWARDS = 200  # Calls of modules before which it looks, while it has found nothing.
# Classes whose instances run in place of a model, by the module that defines them.
_STAND_INS = {"torch._dynamo.eval_frame": "OptimizedModule", "torch.jit._script": "ScriptModule"}


class StepLookup:
    """A name is `Class`, `function`, `Class.method` or `package.module.function`.

    A bare name is sought in the job's own modules and classes, in its models' classes, and on the stack when a model
    runs. Many libraries have a `run` or a `generate` that the user does not mean.
    """

    def __init__(self, name: str, listener: Listener, stand_in_listener: Listener) -> None:
        self._name, self._listener, self._stand_in_listener = name, listener, stand_in_listener
        self._owner, _, self._last = name.rpartition(".")
        self.is_found = False
        self.returns_at_once = False  # It names a generator or a coroutine.
        self._functions: set[FunctionType] = set()
        self.models: set[type] = set()
        self._is_own: dict[str, bool] = {}  # By a module's name.
        self._forwards = 0

    def is_stand_in(self, module: Any) -> bool:
        """Whether it is a compiled or scripted model of the named class."""
        inner = vars(module).get("_modules")
        if isinstance(inner, dict) and "_orig_mod" in inner:
            return any(map(self._is_named, type(inner["_orig_mod"]).__mro__))
        module = vars(module).get("_actual_script_module", module)  # Of a traced one.
        return getattr(vars(module).get("_c"), "qualified_name", "").rpartition(".")[2] == self._last

    def built(self, module: object) -> None:
        """With the first module of each class."""
        self.models.add(type(module))
        self._look_in_class(type(module))
        self._watch_stand_ins()
        if not self.is_found:
            self.look()

    def before_forward(self, frame: FrameType | None) -> tuple[bool, bool]:
        """Whether there is no need to look again, and whether the first call of what it found is already under way."""
        self._forwards += 1
        if self._forwards == 1 or (not self.is_found and self._name in _names_in(sys.modules.get("__main__"))):
            self.look()
        running = [each.f_code for each in _stack(frame) if self._is_running(each)]
        for code in running[-1:]:
            if not any(vars(each).get("__wrapped__", each).__code__ is code for each in self._functions):
                for each in gc.get_referrers(code):
                    self._watch(each)
        is_heard = any(is_watched(each.f_code) for each in _stack(frame))
        return self.is_found or self._forwards >= _MOST_FORWARDS, self.is_found and bool(running) and not is_heard

    def _is_running(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_name != self._last or _is_torchs(frame.f_globals):
            return False
        return not self._owner or f".{getattr(code, 'co_qualname', '')}".endswith(f".{self._name}")

    def look(self) -> None:
        self._watch_stand_ins()
        for names in self._own_modules():
            if not self._owner:
                self._watch(names.get(self._name))
            for each in list(names.values()):
                if issubclass(type(each), type) and (self._owner or self._is_own.get(str(each.__module__))):
                    self._look_in_class(each)
        if self._owner:
            self._watch(_resolve(self._name))
        for kind in _subclasses(sys.modules["torch"].nn.Module):  # An unpickled model is never built.
            if self._is_named(kind):
                self._watch(kind)

    def names(self) -> list[str]:
        """What the user may have meant: the job's functions, then its models."""
        models = sorted(self.models, key=lambda kind: (kind.__module__.startswith("torch."), kind.__name__))
        functions = (
            name
            for names in self._own_modules()
            for name, each in list(names.items())
            if type(each) is FunctionType and self._is_own.get(each.__module__)
        )
        return [*functions, *(kind.__name__ for kind in models)]

    def _own_modules(self) -> list[dict[str, Any]]:
        modules = sys.modules.copy()
        for name in modules.keys() - self._is_own.keys():
            file = _names_in(modules[name]).get("__file__")
            self._is_own[name] = name == "__main__" or (isinstance(file, str) and not is_library(file))
        return [_names_in(module) for name, module in modules.items() if self._is_own[name]]

    def _is_named(self, kind: type) -> bool:
        return kind.__name__ == self._last and f".{kind.__module__}.".find(f".{self._owner}") >= 0

    def _look_in_class(self, kind: type) -> None:
        bases = kind.__mro__
        for base in filter(self._is_named, bases):
            self._watch(base)
        if not self._owner or self._owner in (base.__name__ for base in bases):
            self._watch(_method(kind, self._last))

    def _watch(self, found: Any) -> None:
        if issubclass(type(found), type) and issubclass(found, sys.modules["torch"].nn.Module):
            watch_instances(found, self._listener)
            self.is_found = True
        elif type(found) is FunctionType and found not in self._functions:
            if found.__code__.co_name == self._last and _is_torchs(found.__globals__):
                return  # Dynamo has rules for torch's own functions. One of its decorators has another name.
            if not can_watch(found):
                self.returns_at_once = True
                return
            self._functions.add(found)
            watch_function(found, self._listener)
            self.is_found = True

    def _watch_stand_ins(self) -> None:
        for home, name in _STAND_INS.items():
            kind = _names_in(sys.modules.get(home)).get(name)
            if kind and self._last[:1].isupper():
                watch_instances(kind, self._stand_in_listener)


def _names_in(module: object) -> dict[str, Any]:
    """`vars` would load a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_torchs(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith(("torch.", "profiler_daemon."))


def _method(kind: type, name: str) -> object:
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _resolve(name: str) -> object:
    """`package.module.function` or `package.module.Class.method`, if it is imported."""
    owner, _, last = name.rpartition(".")
    if owner in sys.modules:
        return _names_in(sys.modules[owner]).get(last)
    kind: Any = _resolve(owner) if owner else None
    return _method(kind, last) if issubclass(type(kind), type) else None


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for each in children:
        yield each
        yield from _subclasses(each)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
