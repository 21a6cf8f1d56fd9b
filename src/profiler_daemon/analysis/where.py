"""From time by stack, to the few functions that a report names."""

from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.places import Place

_LEAST_SHARE = 0.02
_LEAST_LINE_SHARE = 0.2


class Where(NamedTuple):
    site: Site  # Of the function's costliest line.
    share: float
    leaf: Place | None  # The library function in which most of its time went, if one stands out.
    lines: list[tuple[int, float]]  # Each with its share of the function's time, if several have a good one.

    def __str__(self) -> str:
        """As in "train (train.py:12, 13)"."""
        return str(self.site.place)[:-1] + "".join(f", {line}" for line, _ in self.lines[1:]) + ")"


def by_function(tally: Tally[Site], steps: Mask, less: Mask | None = None) -> list[Where]:
    """Of what those steps had beyond the steps `less`, the costliest first."""
    amounts: Floats = tally.means(steps) - (0 if less is None else tally.means(less))
    functions: dict[tuple[str, str], list[tuple[Site, float]]] = {}
    for index in np.flatnonzero(amounts).tolist():
        functions.setdefault(tally.keys[index].place[:2], []).append((tally.keys[index], float(amounts[index])))
    totals = {function: max(sum(amount for _, amount in its), 0) for function, its in functions.items()}
    whole = max(sum(totals.values()), 1e-9)
    found = [
        _of_function(functions[each], total, whole) for each, total in totals.items() if total >= _LEAST_SHARE * whole
    ]
    return sorted(found, key=lambda each: (-each.share, each.site.place))


def _of_function(sites: list[tuple[Site, float]], total: float, whole: float) -> Where:
    lines, leaves = dict[Site, float](), dict[tuple[str, str], tuple[float, Place]]()
    for site, amount in sites:
        lines[site._replace(leaf=None)] = lines.get(site._replace(leaf=None), 0) + amount
        if site.leaf:
            leaves[site.leaf[:2]] = leaves.get(site.leaf[:2], (0, site.leaf))[0] + amount, site.leaf
    in_leaf, leaf = max(leaves.values(), default=(0, None))
    costliest = max(lines, key=lambda site: (round(lines[site], 3), site.place))
    shares = dict[int, float]()
    for site, amount in lines.items():
        shares[site.place.line] = shares.get(site.place.line, 0) + amount / total
    others = sorted(each for each in shares if each != costliest.place.line and shares[each] >= _LEAST_LINE_SHARE)
    several = [(line, min(shares[line], 1)) for line in (costliest.place.line, *others)] if others else []
    return Where(costliest, round(total / whole, 3), leaf if in_leaf >= total / 3 else None, several)
