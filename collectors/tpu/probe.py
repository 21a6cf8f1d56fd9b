"""Whether there are TPUs to ask about, and on which ports. This runs in the daemon, so it imports no gRPC."""

import importlib.util
import os

from profiler_daemon.collectors.base import Roots, UnavailableError
from profiler_daemon.collectors.devices import find_on_pci
from profiler_daemon.config.schema import TpuSettings

INSTALL = 'reading TPUs needs tpu-info. From the clone, run: pip install ".[tpu]"'
_PORTS_VARIABLE = "TPU_RUNTIME_METRICS_PORTS"
_DEFAULT_PORT = 8431
_VENDOR = "0x1ae0"  # Google's network cards and disks have it too.
_MODELS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 and v3, v4, v5p, v5e, v6e, 7x.


def probe(settings: TpuSettings, roots: Roots) -> None:
    if not _named_ports(settings) and not find_on_pci(roots.sys, _VENDOR, _MODELS):
        raise UnavailableError("no TPU was found. If there is one, name its runtime's ports in collectors.tpu.ports.")
    if importlib.util.find_spec("tpu_info") is None:
        raise UnavailableError(INSTALL)


def ports(settings: TpuSettings) -> list[int]:
    return _named_ports(settings) or [_DEFAULT_PORT]


def _named_ports(settings: TpuSettings) -> list[int]:
    words = settings.ports or os.environ.get(_PORTS_VARIABLE, "").replace(",", " ").split()
    for word in words:
        if not (word.isdecimal() and len(word) <= 5 and 0 < int(word) < 65536):
            source = "collectors.tpu.ports" if settings.ports else _PORTS_VARIABLE
            raise UnavailableError(f"{source} has {word!r}, which is not a port. Write numbers, such as 8431.")
    return list(dict.fromkeys(map(int, words)))
