"""Finding where a job's first step begins. No step ends before it, so that is taken to be the first forward pass."""

import sys
from collections.abc import Callable

from profiler_daemon.client.hook.dynamo import never_compiled, without_dynamo
from profiler_daemon.client.hook.site.import_watch import when_imported


def at_first_forward(action: Callable[[], None]) -> None:
    """Calls `action` once, before the first module runs or the first function is compiled.

    A global forward hook must be gone before torch.compile sees it. Dynamo would guard on it and compile again once it
    is removed, and a compiled module warns of it.
    """
    torch, modules = sys.modules["torch"], sys.modules["torch.nn.modules.module"]
    is_done = False

    def begin(*_: object) -> None:
        nonlocal is_done
        if not is_done and not torch.utils.data.get_worker_info():
            is_done = True
            forward_hook.remove()
            registration_hook.remove()
            action()

    @never_compiled
    def before_forward(*_: object) -> None:
        if not torch.compiler.is_compiling():
            begin_now()

    def after_registration(parent: object, *_: object) -> None:
        if type(parent).__name__ == "OptimizedModule":
            forward_hook.remove()

    begin_now = without_dynamo(begin)
    forward_hook = modules.register_module_forward_pre_hook(before_forward)
    registration_hook = modules.register_module_module_registration_hook(after_registration)
    when_imported("torch._dynamo", lambda: sys.modules["torch._dynamo"].on_compile_start(begin))
