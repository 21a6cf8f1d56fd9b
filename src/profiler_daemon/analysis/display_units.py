"""A series in the units that people read, as tracks, tables and the page show it."""

from profiler_daemon.analysis.profile import ON_CPU_SERIES, RUNNABLE_SERIES, Role, Series
from profiler_daemon.units import MIB, SECOND

LEVELS = {
    "bytes": ("MiB", 1 / MIB),
    "hertz": ("MHz", 1e-6),
    "seconds": ("ms", 1e3),
    "watts": ("W", 1.0),
    "ratio": ("%", 100.0),
    "celsius": ("°C", 1.0),
    "events": ("count", 1.0),
    "": ("count", 1.0),
}
RATES = {
    "bytes": ("MiB/s", 1 / MIB),
    "seconds": ("s/s", 1.0),
    "nanoseconds": ("s/s", 1 / SECOND),
    "joules": ("W", 1.0),
    "events": ("per s", 1.0),
}


def display_unit(series: Series) -> tuple[str, float]:
    """Its name, and what to multiply the values by."""
    if not series.is_rate:
        return LEVELS.get(series.unit, (series.unit, 1.0))
    if (series.unit, series.owner.role) == ("joules", Role.DEVICE):
        return "J/s", 1.0  # Beside "power (W)", "energy (W)" reads as a mistake.
    return RATES.get(series.unit, (f"{series.unit}/s", 1.0))


def public_name(series: Series) -> str:
    """Empty for those that are worked out from threads' states, which no collector has."""
    return "" if series.name in (ON_CPU_SERIES, RUNNABLE_SERIES) else series.name
