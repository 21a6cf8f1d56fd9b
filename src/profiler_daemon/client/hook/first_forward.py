"""Hearing of a job's first forward passes. No step ends before the first, so the first step is taken to begin there."""

import sys
import threading
from collections.abc import Callable

from profiler_daemon.client.hook.dynamo import never_compiled, without_dynamo
from profiler_daemon.client.hook.site.import_watch import when_imported


def before_forwards(is_done: Callable[[], bool]) -> None:
    """Calls `is_done` before each module runs, until it returns True or the job uses torch.compile.

    A global forward hook must be gone before torch.compile sees it. Dynamo would guard on it and compile again once it
    is removed, and a compiled module warns of it.
    """
    torch, modules = sys.modules["torch"], sys.modules["torch.nn.modules.module"]

    def ask() -> None:
        if torch.utils.data.get_worker_info() or is_done():
            forward_hook.remove()

    @never_compiled
    def before_forward(*_: object) -> None:
        if not torch.compiler.is_compiling():
            ask_now()

    def is_added(module: object) -> None:
        if type(module).__name__ == "OptimizedModule":
            forward_hook.remove()

    ask_now = without_dynamo(ask)
    forward_hook = modules.register_module_forward_pre_hook(before_forward)
    when_building(is_added)
    at_each_compilation("start", forward_hook.remove)


def when_building(action: Callable[[object], None]) -> None:
    """Calls `action` with each module that is given a parameter or a child, and with the child."""
    is_tracing, modules = sys.modules["torch"].compiler.is_dynamo_compiling, sys.modules["torch.nn.modules.module"]
    call = without_dynamo(action)

    @never_compiled
    def registered(parent: object, name: str, child: object) -> None:
        if not is_tracing():
            call(parent)
            if isinstance(child, modules.Module):
                call(child)

    # They stay for good: torch loops over these hooks without a copy, on whichever thread builds a module.
    modules.register_module_module_registration_hook(registered)
    modules.register_module_parameter_registration_hook(registered)


def at_each_compilation(edge: str, action: Callable[[], object]) -> None:
    """`edge` is "start" or "end"."""

    def call(*_: object) -> None:
        if not sys.modules["torch"].utils.data.get_worker_info():
            action()

    when_imported("torch._dynamo", lambda: getattr(sys.modules["torch._dynamo"], f"on_compile_{edge}")(call))


def at_first_forward(action: Callable[[], None]) -> None:
    """Calls `action` once, before the first module runs or the first function is compiled."""
    first = threading.Lock()  # Never released.

    def begin() -> bool:
        if first.acquire(blocking=False):
            action()
        return True

    before_forwards(begin)
    at_each_compilation("start", begin)
