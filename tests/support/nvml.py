"""Builds the stand-in for NVIDIA's library, and steers it while it runs. The benchmarks use it too."""

import ctypes
import mmap
import subprocess
from pathlib import Path

CALLS = ["init", "handle", "utilization", "memory", "power", "energy", "clock", "temperature", "reasons"]
CALLS += ["processes", "events", "fields", "nvlink", "gpm", "tensor"]
UNSUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, UNKNOWN, HANG, CRASH = 3, 4, 9, 15, 999, -1, -2
_Int = ctypes.c_int64


class _Gpu(ctypes.Structure):
    _fields_ = (("mig", _Int), ("xids", _Int), ("faults", _Int * len(CALLS)), ("calls", _Int * len(CALLS)))


class _Control(ctypes.Structure):
    _fields_ = (
        ("gpus", _Int),
        ("step", _Int),
        ("reasons", _Int),
        ("pids", _Int * 2),
        ("gpu", _Gpu * 8),
        ("sm_clock", _Int),
        ("opens", _Int),
        ("closes", _Int),
        ("open_delay", _Int),
    )


def build(folder, old=False):
    """Returns the folder."""
    options = [f"-DCALLS={','.join(f'CALL_{name}' for name in CALLS)}", *["-DOLD"] * old]
    source, library = Path(__file__).with_suffix(".c"), Path(folder, "libnvidia-ml.so.1")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", *options, "-o", library, source], check=True)
    return folder


class StandIn:
    """A process that has `environment` sees a change to `control` at once. `pids` and `sm_clock` are GPU 1's."""

    def __init__(self, library_folder, folder, gpus=2):
        path = Path(folder, "nvml-control")
        path.write_bytes(bytes(ctypes.sizeof(_Control)))
        with open(path, "r+b") as file:
            self.control = _Control.from_buffer(mmap.mmap(file.fileno(), 0))
        self.control.gpus = gpus
        self.environment = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STAND_IN": str(path)}

    def fail(self, index, code, *calls):
        """Code 0 mends them."""
        for call in calls or CALLS[1:]:
            self.control.gpu[index].faults[CALLS.index(call)] = code

    def calls(self, index, call):
        return self.control.gpu[index].calls[CALLS.index(call)]
