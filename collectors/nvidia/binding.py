"""NVIDIA's binding, nvidia-ml-py. Other distributions use its import name, `pynvml`, for older code."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from profiler_daemon.collectors.base import UnavailableError

_NEWEST_NEEDED = "nvmlDeviceGetCurrentClocksEventReasons"


def _import() -> Any:
    found = importlib.util.find_spec("pynvml")
    if found and found.submodule_search_locations is None:
        return importlib.import_module("pynvml")
    # PyPI's pynvml before version 12 is a package, which hides NVIDIA's module even in the same folder.
    for path in (os.path.join(folder, "pynvml.py") for folder in sys.path if os.path.isabs(folder)):
        spec = importlib.util.spec_from_file_location("_nvidia_ml_py", path)
        if os.path.isfile(path) and spec and spec.loader:
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return None


pynvml = _import()
if not hasattr(pynvml, _NEWEST_NEEDED):
    raise UnavailableError(
        "nvidia-ml-py 12.535 or later is missing, or another distribution has replaced its pynvml.py. "
        f"Run `{sys.executable} -m pip install --upgrade --force-reinstall nvidia-ml-py`."
    )
