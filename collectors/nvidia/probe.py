"""Whether the driver's library is here. This runs in the daemon, so it loads nothing."""

import os

from profiler_daemon import pods
from profiler_daemon.collectors.base import Roots, UnavailableError

LIBRARY = "libnvidia-ml.so.1"
NO_LIBRARY = f"found no {LIBRARY}. " + pods.remedy(
    "On a host with NVIDIA GPUs, install the driver, or add the library's folder to the daemon's LD_LIBRARY_PATH.",
    "On a node with NVIDIA GPUs, give the daemon's pod NVIDIA's runtime, as the chart's nvidia.enabled does.",
)
_LOADER_CACHE = "/etc/ld.so.cache"
_MULTIARCH = f"{os.uname().machine}-linux-gnu"
_SYSTEM_FOLDERS = [f"{root}/{lib}" for root in ("/usr", "") for lib in ("lib", "lib64", f"lib/{_MULTIARCH}")]


def probe(settings: object, roots: Roots) -> None:
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *_SYSTEM_FOLDERS]
    if not any(os.path.exists(f"{folder}/{LIBRARY}") for folder in folders) and not _is_cached():
        raise UnavailableError(NO_LIBRARY)


def _is_cached() -> bool:
    """Every format of the loader's cache holds its paths as plain C strings."""
    try:
        with open(_LOADER_CACHE, "rb") as file:
            return f"/{LIBRARY}\0".encode() in file.read()
    except OSError:
        return False
