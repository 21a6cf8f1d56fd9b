"""`profiler-daemon run` puts this folder on PYTHONPATH, so every Python that the command starts runs this first.

Most of those never train, and may have to compile this file. So all else waits for torch or profiler_daemon.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _load(name: str) -> "dict[str, Any]":
    names = {"__name__": name}
    path = os.path.join(_FOLDER, name + ".py")
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    return names


class _Trigger:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in ("torch", "profiler_daemon") or self not in sys.meta_path:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        import importlib.util

        _load("on_import")["watch_imports"](_PLAN, _load("import_watch")["when_imported"])
        return importlib.util.find_spec(name)


_FOLDER, _PLAN = os.path.dirname(__file__), os.environ.get("PROFILER_DAEMON_RUN")
if _PLAN and sys.hexversion >= 0x030A0000:
    sys.meta_path.insert(0, _Trigger())
sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")  # The user's own.
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
