"""Numbers as the views write them."""

import datetime
import itertools
from collections.abc import Sequence

from profiler_daemon.analysis.percentiles import Percentiles
from profiler_daemon.analysis.run import Finding

_MOST_RANGES = 4


def duration(microseconds: float, whole_from: float = 9.95) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(value := microseconds / scale) >= 0.9995:
            return f"{value:,.{0 if abs(value) >= whole_from else 1}f} {unit}"
    return f"{microseconds:.0f} us"


def precise(microseconds: float) -> str:
    """With one more digit, for two times that are close."""
    return duration(microseconds, whole_from=99.95)


def percentiles(found: Percentiles) -> str:
    return ", ".join(f"{name} {duration(value)}" for name, value in found._asdict().items())


def _unbroken(numbers: Sequence[int]) -> list[list[int]]:
    """The first and last of each series that has no hole."""
    found: list[list[int]] = []
    for number in sorted(numbers):
        if found and number <= found[-1][1] + 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return found


def ranges(numbers: Sequence[int]) -> str:
    """As in "0-3, 8"."""
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in _unbroken(numbers))


def step_ranges(numbers: Sequence[int]) -> str:
    """As in "steps 3, 17-24"."""
    if len(series := _unbroken(numbers)) <= _MOST_RANGES:
        return f"step{'s' * (len(numbers) > 1)} {ranges(numbers)}"
    first, last = series[0][0], series[-1][1]
    if len(series) == len(numbers) and len({b[0] - a[0] for a, b in itertools.pairwise(series)}) == 1:
        return f"one step in {series[1][0] - first}, from {first} to {last}"
    return f"{len(numbers):,} steps from {first} to {last}"


def steps_of(finding: Finding) -> str:
    if not finding.thinned:
        return step_ranges(finding.steps)
    first, last, count = finding.thinned
    return f"steps {first}-{last}" if count > last - first else f"{count:,} steps from {first} to {last}"


def size_of(size: float) -> str:
    """Bytes, to two or three digits."""
    unit, value = next(
        ((unit, size / 1e3**power) for unit, power in (("GB", 3), ("MB", 2), ("kB", 1)) if size >= 1e3**power),
        ("bytes", size),
    )
    return f"{value:,.{1 if value < 10 else 0}f} {unit}"


def headline(finding: Finding) -> str:
    """As in "steps 17-24: 83 ms, against 29 ms usually (+54 ms)"."""
    if finding.headline:
        return finding.headline
    taken, usual = finding.step_us, finding.usual_us
    busy = "" if finding.busy_share is None else f", GPU busy {finding.busy_share:.0%}"
    if usual is None:
        return f"every step: {duration(taken)}{busy or ' on average'}"
    comparison = f"against {duration(usual)} usually ({signed(taken - usual)})"
    return f"{steps_of(finding)}: {duration(taken)}, {comparison}{busy}"


def signed(microseconds: float) -> str:
    return ("+" if microseconds >= 0 else "") + duration(microseconds)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def size(finding: Finding) -> str:
    return "" if finding.headline else signed(finding.extra_us)


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted_noun(number: float, noun: str, plural: str = "") -> str:
    """As in "1 call" and "4,096 calls"."""
    whole = max(round(number), 1)
    return f"{whole:,} {noun if whole == 1 else plural or noun + 's'}"


def bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:,.1f} GB/s" if bytes_per_second >= 1e8 else f"{bytes_per_second / 1e6:,.1f} MB/s"


def local_time(unix_ns: float) -> datetime.datetime | None:
    """None for a time that is no date since 2000, as in a trace that has no base time."""
    return datetime.datetime.fromtimestamp(unix_ns / 1e9).astimezone() if 9.4e17 < unix_ns < 1e19 else None


def aside(finding: Finding, has_peers: bool) -> str:
    run = finding.run
    whose = f" of {finding.whose if run.group or finding.is_of_job else f'rank {run.identity.rank}'}" * (
        has_peers and run.identity.rank is not None
    )
    return f"Briefer, in {steps_of(finding)}{whose}: {size(finding)}. {finding.title}."
