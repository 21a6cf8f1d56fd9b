"""A run's steps, the parts that their time is split into, and which steps the others are compared with."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from profiler_daemon.analysis.slices import Slices
from profiler_daemon.formats.arrays import Floats, Ints, Mask

# Parts that hold time only until a cause has claimed it.
RUNNABLE, ON_DISK, LOADING, COPYING = "runnable", "on_disk", "loading", "copying"
IN_PYTHON = "in_python_us"  # A measure: what samples show to be the job's own Python, outside ops.
PHASE = "phase_"  # Begins the name of each phase's measure, as in `phase_data_us`.


@dataclass
class Steps:
    """One row for each step, in order of time."""

    numbers: Ints
    starts: Floats  # From the run's `origin`.
    durs: Floats
    parts: dict[str, Floats] = field(default_factory=dict)  # They add up to `durs`. One that is left out is zero.
    measures: dict[str, Floats] = field(default_factory=dict)  # Evidence, which is no share of the time.

    # In a journal a row may be the mean of several steps: their count, and the last one's number.
    counts: Floats | None = None
    lasts: Ints | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.counts is None else self.counts

    @property
    def last_numbers(self) -> Ints:
        return self.numbers if self.lasts is None else self.lasts

    def quantiles(self, rows: Mask, shares: list[float]) -> Floats:
        """Of those steps' lengths."""
        if self.counts is None:
            durs = np.sort(self.durs[rows])
            return durs[[int(share * (len(durs) - 1)) for share in shares]]
        order = np.argsort(self.durs[rows])
        passed = np.cumsum(self.counts[rows][order])
        places = np.searchsorted(passed, np.floor(np.array(shares) * (passed[-1] - 1)), "right")
        found: Floats = self.durs[rows][order][places]
        return found

    def part(self, name: str) -> Floats:
        return self.parts[name] if name in self.parts else np.zeros(len(self))

    def sum_of(self, parts: Iterable[str]) -> Floats:
        return sum((self.parts[name] for name in parts if name in self.parts), np.zeros(len(self)))

    def measure(self, name: str) -> Floats:
        return self.measures[name] if name in self.measures else np.full(len(self), np.nan)

    def estimate(self, name: str, values: Floats) -> None:
        """Fills in a measure. Where the steps have it already, that is more exact, and stays."""
        self.measures[name] = np.where(np.isnan(self.measure(name)), values, self.measure(name))

    def explain_faults(self, counts: Floats) -> None:
        """For a cause whose time holds some page faults, so that no other claims time for the same ones."""
        self.measures["explained_faults"] = np.nan_to_num(self.measure("explained_faults")) + counts

    def move(self, name: str, wanted: Floats, *sources: str) -> None:
        """Give a part as much of what it wants as these others have, so that the sum stays the same."""
        for source in sources:
            moved = np.minimum(np.fmax(wanted, 0), self.part(source))
            self.parts[source], self.parts[name] = self.part(source) - moved, self.part(name) + moved
            wanted = wanted - moved

    def phases(self) -> dict[str, Floats]:
        """Those that are known."""
        return {
            name.removeprefix(PHASE).removesuffix("_us"): each
            for name, each in self.measures.items()
            if name.startswith(PHASE)
        }

    def as_slices(self) -> Slices:
        return Slices.between(self.starts, self.ends)

    def busy_share(self, rows: Mask) -> float | None:
        """Of the device in those steps, if it was traced."""
        busy = self.measure("device_busy_us")[rows].sum()
        return float(busy / max(self.durs[rows].sum(), 1e-9)) if self.has_kernels else None

    @property
    def has_kernels(self) -> bool:
        """Whether a device's work was traced, and so the steps were measured on the device."""
        return "device_busy_us" in self.measures

    @property
    def has_unseen_device(self) -> bool:
        """Whether the job used a device whose work was not traced."""
        return "device_utilization" in self.measures

    @property
    def ends(self) -> Floats:
        return self.starts + self.durs


def counted(steps: Steps) -> Mask:
    """A job's first step starts workers, compiles and allocates. One that a profiler slowed is no evidence either."""
    found: Mask = (steps.numbers != 0) | (len(steps) < 3)
    if not found.any():  # Damage has numbered them all 0.
        return ~found
    if "profiled" not in steps.measures:
        return found
    is_plain = found & ~(steps.measures["profiled"] > 0)
    return is_plain if is_plain.sum() > len(steps) / 4 else found


def usual_steps(steps: Steps) -> Mask:
    """Those near the median, or near the quickest fifth if most are slow."""
    candidates = counted(steps)
    low, middle = steps.quantiles(candidates, [0.2, 0.5])
    found: Mask = candidates & (steps.durs <= 1.15 * min(middle, 1.2 * low))
    if steps.counts is not None:  # A row of a few odd quick steps would weigh as much as one of thousands.
        found &= steps.durs >= low / 1.15
    return found


def level(values: Floats, usual: Mask) -> float:
    """NaN if none of the usual steps has a value."""
    known = values[usual]
    known.sort()  # A third of np.median's time, which counts with thousands of ranks.
    count = len(known) if len(known) and not math.isnan(known[-1]) else np.count_nonzero(~np.isnan(known))
    return float(known[count // 2] + known[(count - 1) // 2]) / 2 if count else np.nan


def excess(values: Floats, usual: Mask) -> Floats:
    return values - level(values, usual)


def rising(values: Floats, numbers: Ints) -> tuple[float, float] | None:
    """The first and last value of a line through them, if they follow one that clearly rises, and do not just jump."""
    if len(values) < 8 or np.ptp(numbers) == 0:
        return None
    quarters = np.array([np.median(each) for each in np.array_split(values, 4)])
    rises = np.diff(quarters)
    if (
        not rises.min() > 0.12 * rises.sum()
        or quarters[-1] < 1.6 * quarters[0]
        or np.corrcoef(values, numbers)[0, 1] < 0.7
    ):
        return None
    first, last = np.polyval(np.polyfit(numbers - numbers[0], values, 1), [0, numbers[-1] - numbers[0]])
    return max(float(first), 0), float(last)
