"""`profiler-daemon run` puts this folder on PYTHONPATH, so every Python that the command starts runs this first.

That Python may be another than ours, with nothing of ours installed, or one too old for it. Most such Pythons never
train, so nothing more is imported until the job imports torch or profiler_daemon.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_PLAN = os.environ.get("PROFILER_DAEMON_RUN", "")
_is_attached = False


class _Lender:
    """The last of the finders. It gives this Python the packages of `run`'s that it lacks."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "profiler_daemon" and not (name == "msgpack" and _is_attached):
            return None
        import importlib.util
        import json

        folder = json.loads(_PLAN)["packages"][name]
        return importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))


def _attach() -> None:
    global _is_attached
    if not _is_attached:
        _is_attached = True
        try:
            from profiler_daemon.client.hook import planned
        except (ImportError, FileNotFoundError) as error:
            print("profiler-daemon: cannot attach to this Python:", repr(error), file=sys.stderr)
        else:
            planned.install(_PLAN)


def _watch_imports() -> None:
    when_imported = __import__("import_watch").when_imported
    del sys.modules["import_watch"]
    sys.meta_path.append(_Lender())
    when_imported("torch", _attach)
    when_imported("profiler_daemon", _attach)


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    if sys.hexversion >= 0x030A0000 and _PLAN:
        _watch_imports()
finally:
    _run_the_users_own()
