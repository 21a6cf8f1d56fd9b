"""Totals for each op name, as text."""

from collections.abc import Callable

import numpy as np

from profiler_daemon.errors import closest, printable
from profiler_daemon.events import parse_event
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.events import ALL_THREADS, ENERGY_KEY, STATE_KEYS, STEP_PREFIX, is_time
from profiler_daemon.merged.ops import Ops
from profiler_daemon.records import MARK_PREFIX

_HEADINGS = {
    "calls": "Calls",
    "dur": "Total",
    "on_cpu_us": "On CPU",
    "runnable_us": "Runnable",
    "blocked_us": "Blocked",
    ENERGY_KEY: "Energy",
}
_NAME_WIDTH = 40


class OpTable:
    def __init__(self) -> None:
        self.estimates: set[str] = set()
        self.notes: list[str] = []
        self._rows: dict[object, int] = {}  # By name as shown.
        self._row_of: dict[object, int] = {}
        self._sums: dict[str, Floats] = {}
        self._measured: dict[str, Floats] = {}  # How many calls each sum holds.

    def add(self, ops: Ops) -> None:
        events, rows = ops.chunk.events, self._rows
        names = [events[index].name for index in ops.places.tolist()]
        for name in dict.fromkeys(names):
            shown = "ProfilerStep*" if str(name).startswith(STEP_PREFIX) else name
            self._row_of[name] = rows.setdefault(shown, len(rows))
        places = np.array([self._row_of[name] for name in names], np.intp)
        for key, column in {"calls": np.ones(len(places)), "dur": ops.dur, **ops.values}.items():
            known = ~np.isnan(column)
            for totals, weights in ((self._sums, column[known]), (self._measured, None)):
                totals[key] = self._padded(totals, key) + np.bincount(places[known], weights, len(rows))

    def _padded(self, totals: dict[str, Floats], key: str) -> Floats:
        column = totals.get(key, np.zeros(0))
        return np.concatenate([column, np.zeros(len(self._rows) - len(column))])

    def render(self, sort_by: str = "dur", row_limit: int = 20) -> str:
        if all(str(name).startswith(MARK_PREFIX) for name in self._rows):
            return "\n".join(["The trace has no CPU ops.", *self.notes])
        sums = {key: self._padded(self._sums, key) for key in self._sums}
        sort_by = self._sort_key(sort_by)
        order = np.argsort(-sums.get(sort_by, sums["dur"]), kind="stable").tolist()
        names = [printable(str(name)) for name in self._rows]
        order = [row for row in order if not names[row].startswith(MARK_PREFIX)]
        shown = order if row_limit < 0 else order[:row_limit]
        keys = [key for key in _HEADINGS if key in sums]
        for key in sums:
            own = key.removesuffix(ALL_THREADS)
            if key not in keys and (key == own or (sums[key] != sums[own])[shown].any()):
                keys.append(key)

        columns = [["Name", *(_shortened(names[row]) for row in shown)]]
        for key in keys:
            heading = "(all threads)" if key.endswith(ALL_THREADS) else _heading(key)
            columns.append([heading, *map(self._cell(key, sums), shown)])
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in zip(*columns, strict=True)
        ]
        lines.insert(1, "-" * (sum(widths) + 2 * len(keys)))
        cells = [cell for column in columns[1:] for cell in column[1:]]
        legend = ["Children are included."]
        if sort_by not in sums:
            legend.append(f"Sorted by Total, since {sort_by} was not counted.")
        if len(shown) < len(order):
            legend.append(f"{len(order) - len(shown)} more rows are not shown.")
        for sign, meaning in (("~", "an estimate"), (">", "some calls were not measured"), ("-", "not measured")):
            if any(cell.startswith(sign) for cell in cells):
                legend.append(f"{sign} {meaning}.")
        return "\n".join([*lines, " ".join(legend), *self.notes])

    def _sort_key(self, key: str) -> str:
        if key in self._sums:
            return key
        try:
            name = parse_event(key).name
        except ValueError:
            if key not in STATE_KEYS:
                guess = closest(key, self._sums)
                hint = f'Did you mean "{guess}"?' if guess else f"Choose from {', '.join(self._sums)}."
                raise ValueError(f'cannot sort by "{key}". {hint}') from None
            name = key
        return name

    def _cell(self, key: str, sums: dict[str, Floats]) -> Callable[[int], str]:
        measured = self._padded(self._measured, key)
        is_clock = key.removesuffix(ALL_THREADS) in ("task-clock", "cpu-clock")
        is_duration = key == "dur" or is_time(key) or is_clock

        def cell(row: int) -> str:
            if not measured[row]:
                return "-"
            value = sums[key][row] / (1000 if is_clock else 1)
            is_estimate = key.removesuffix(ALL_THREADS) in self.estimates
            sign = ">" * bool(measured[row] < sums["calls"][row]) + "~" * is_estimate
            if key == ENERGY_KEY:
                return f"{sign}~{value:,.1f} J"
            return sign + (_time(value) if is_duration else f"{value:,.0f}")

        return cell


def _heading(key: str) -> str:
    return _HEADINGS.get(key) or (key.removesuffix("_us").replace("_", " ").capitalize() if is_time(key) else key)


def _shortened(name: str) -> str:
    if len(name) <= _NAME_WIDTH:
        return name
    return f"{name[:12]}…{name[13 - _NAME_WIDTH :]}"


def _time(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:.2f} s"
    if microseconds >= 1e3:
        return f"{microseconds / 1e3:.2f} ms"
    return f"{microseconds:.1f} us" if microseconds else "0"
