"""What a table of steps holds besides their times."""

from profiler_daemon.analysis.phases import PHASES
from profiler_daemon.analysis.steps import PHASE
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.formats.chrome.events import ENERGY_KEY
from profiler_daemon.readers.tables import Columns

_OF_NO_CAUSE = ("workers", "workers_cpu_us", ENERGY_KEY, "profiled")
_OF_DEVICE = (
    *("host_step_us", "device_busy_us", "collective_kernels_us", "exposed_collective_us", "exposed_copy_us"),
    *("kernels", "kernel_us", "kernel_blocks", "launches", "device_utilization", "catch_up_us"),
)

# A table is of one rank, so it has no part that takes the others to know.
COLUMNS = Columns(
    parts=[name for name in PARTS if not (name in CAUSES and CAUSES[name].is_waiting_for_ranks)],
    measures={column: name for cause in CAUSES.values() for column, name in cause.columns.items()}
    | {name: name for name in (*_OF_NO_CAUSE, *_OF_DEVICE, *(f"{PHASE}{each}_us" for each in PHASES))},
)
