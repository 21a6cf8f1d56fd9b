"""Hearing of each call of one function, at no cost to any other.

The function's code is replaced, and not its name. So it stays the same object: references that the job has taken lead
to it, and pickle finds it. TorchScript reads the source through `__wrapped__`, and Dynamo traces straight through.
"""

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from profiler_daemon.client.hook.dynamo import never_compiled, without_dynamo

# It runs in the function's own globals, so all that it needs comes as defaults. New code must have the same free
# variables as the old.
_SOURCE = """
def outer({free}):
    def call(*args, _pd_original, _pd_is_tracing, _pd_listener, **kwargs):
        if 0:
            [{free}]
        if _pd_is_tracing() or not _pd_listener:
            return _pd_original(*args, **kwargs)
        token = _pd_listener.before(args)
        if token is None:
            return _pd_original(*args, **kwargs)
        try:
            return _pd_original(*args, **kwargs)
        finally:
            _pd_listener.after(token)
"""
_FILE = "<profiler_daemon>"
_RETURNS_AT_ONCE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Listener:
    """`before` gets a call's positional arguments. `after` gets its result at the call's end, unless that is None."""

    def __init__(self, before: Callable[[tuple[Any, ...]], object], after: Callable[[Any], None]) -> None:
        self.before, self.after = without_dynamo(before), without_dynamo(after)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle and dill copy a script's functions whole. The copy has False here, and runs unwatched."""
        return bool, ()


def can_watch(function: FunctionType) -> bool:
    """A call of a generator or a coroutine returns before its work is done."""
    return not function.__code__.co_flags & _RETURNS_AT_ONCE


def is_watched(code: CodeType) -> bool:
    return code.co_filename == _FILE


def watch_function(function: FunctionType, listener: Listener) -> None:
    old = function.__code__
    if is_watched(old):
        return
    original = FunctionType(old, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__annotations__"):
        setattr(original, name, getattr(function, name))
    if "__wrapped__" not in vars(function):
        vars(function).setdefault("__signature__", inspect.signature(function))
        vars(function)["__wrapped__"] = original
    is_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
    added = {"_pd_original": original, "_pd_is_tracing": is_tracing, "_pd_listener": listener}
    function.__kwdefaults__ = (function.__kwdefaults__ or {}) | added
    function.__code__ = _code_like(old)
    never_compiled(function)


def _code_like(old: CodeType) -> CodeType:
    code = compile(_SOURCE.format(free=", ".join(old.co_freevars)), _FILE, "exec")
    for _ in ("outer", "call"):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code.replace(co_name=old.co_name)


def watch_instances(kind: type, listener: Listener) -> None:
    """Calls of a module class's instances. A global forward hook would slow every module, and torch.compile warns of
    it. An instance's hook would turn off the fast path of nn.TransformerEncoderLayer, and be saved with the model."""
    if "__call__" not in vars(kind):

        @never_compiled
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return super(kind, self).__call__(*args, **kwargs)  # type: ignore[arg-type]

        kind.__call__ = __call__  # type: ignore[method-assign]
    if isinstance(function := vars(kind)["__call__"], FunctionType):
        watch_function(function, listener)
