"""Attaching a Python under `run`, once it has imported torch or profiler_daemon.

That Python may be another than ours, with nothing of ours installed.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec


class _Attacher:
    def __init__(self, plan: str) -> None:
        self._plan, self._is_attached = plan, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """As the last of the finders, it gives this Python the packages of `run`'s that it lacks."""
        if name != "profiler_daemon" and not (name == "msgpack" and self._is_attached):
            return None
        folder = json.loads(self._plan)["packages"][name]
        return importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))

    def attach(self) -> None:
        if not self._is_attached:
            self._is_attached = True
            try:
                from profiler_daemon.client.hook import planned
            except (ImportError, FileNotFoundError) as error:
                print("profiler-daemon: cannot attach to this Python:", repr(error), file=sys.stderr)
            else:
                planned.install(self._plan)


def watch_imports(plan: str, when_imported: Callable[[str, Callable[[], None]], None]) -> None:
    sys.meta_path.append(attacher := _Attacher(plan))
    when_imported("torch", attacher.attach)
    when_imported("profiler_daemon", attacher.attach)
