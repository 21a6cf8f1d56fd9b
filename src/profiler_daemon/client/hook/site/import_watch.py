"""Hearing that a module has been imported. `run` loads this by its path, so it imports nothing of ours."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` when the module's own code has run, or now if it is there already."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path = [_Watch(name, action), *sys.meta_path]  # An import may be going through the old list.


class _Watch:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """The spec that the finders after this one give. It may only be asked for, and never be loaded."""
        finders = sys.meta_path
        if name != self._name or self not in finders:
            return None
        later = (each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name:  # A loader may serve many.
                vars(loader).pop("exec_module", None)
                if self in sys.meta_path:
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                    self._action()

        loader.exec_module = exec_module
