"""What a process knows of its own place in a job."""

import contextlib
import os
import sys

from profiler_daemon import jobs
from profiler_daemon.records import Record


def own_identity() -> Record:
    """torch.distributed's rank comes first. The workers of a node can share SLURM_PROCID, and even RANK."""
    found = jobs.identity(os.environ)
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):  # It may be half imported, or be torn down meanwhile.
        if distributed and distributed.is_initialized():
            _known_ranks[os.getpid()] = distributed.get_rank()
    return found | {"rank": _known_ranks.get(os.getpid(), found["rank"])}


_known_ranks: dict[int, int] = {}  # By pid. A rank outlasts its process group, and a forked child has none.
