"""The job's settings that bear on its speed. Only the job can tell them."""

import contextlib
import os
import sys

from profiler_daemon import pods
from profiler_daemon.jobs import IN_POD
from profiler_daemon.records import Record

_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "LD_PRELOAD",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
    "THP_MEM_ALLOC_ENABLE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUDA_LAUNCH_BLOCKING",
    "HIP_LAUNCH_BLOCKING",
    "AMD_SERIALIZE_KERNEL",
    "TORCH_DISTRIBUTED_DEBUG",
)


def settings_note() -> Record:
    found = {name: os.environ[name][:80] for name in _VARIABLES if name in os.environ}
    found |= {"python": sys.version.partition(" ")[0], "cpus": str(len(os.sched_getaffinity(0)))}
    found |= {IN_POD: "1"} if pods.in_pod() else {}
    with contextlib.suppress(Exception):
        torch = sys.modules["torch"]
        found |= {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())}
        found |= {"anomaly_detection": "1"} if torch.is_anomaly_enabled() else {}
        found |= {"cudnn_benchmark": "1"} if torch.backends.cudnn.benchmark else {}
        found |= {"deterministic": "1"} if torch.are_deterministic_algorithms_enabled() else {}
        found["float32_matmul_precision"] = torch.get_float32_matmul_precision()
    found |= (
        {"tracemalloc": "1"} if sys.modules.get("_tracemalloc") and sys.modules["_tracemalloc"].is_tracing() else {}
    )
    return {"type": "note", "source": "client", "pid": os.getpid(), "settings": found}
