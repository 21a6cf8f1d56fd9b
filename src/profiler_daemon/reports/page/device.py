"""The GPU's summary."""

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.device.model import DeviceSummary
from profiler_daemon.reports.page.shrink import Json, text

_MOST_KERNELS = 15
_LONGEST_NAME = 2000  # Templated kernels may differ only far into their names.


def device_summary(device: DeviceSummary, steps: int) -> Json:
    def row(name: str, calls: int, total_us: float, last: str) -> list[object]:
        return [text(name, _LONGEST_NAME), f"{round(calls / steps, 1):,g}", total_us / steps, text(last)]

    return {
        "busy": device.busy_share,
        "exposed": device.exposed_communication_share if device.communication_share else None,
        "idle": list(device.idle_shares.items()),
        "kernels": [
            row(each.name, each.calls, each.total_us, each.op or "") for each in device.kernels[:_MOST_KERNELS]
        ],
        "copies": [
            row(each.name, each.calls, each.total_us, wording.bandwidth(rate) if rate else "")
            for each in device.copies
            for rate in [each.bytes_per_second]
        ],
    }
