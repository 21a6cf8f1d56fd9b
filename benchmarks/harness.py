"""What a benchmark reports, and the arithmetic that they share."""

import statistics
from dataclasses import dataclass


@dataclass
class Row:
    """`values` has one figure for each round. Their median must not pass `limit`, or with `at_least` must reach it."""

    name: str
    values: list[float]
    limit: float | None = None
    unit: str = ""
    detail: str = ""
    at_least: bool = False

    @property
    def median(self):
        return statistics.median(self.values)

    @property
    def holds(self):
        return self.limit is None or (self.median >= self.limit if self.at_least else self.median <= self.limit)

    def __str__(self):
        bound = "at least" if self.at_least else "limit"
        verdict = (
            "" if self.limit is None else f"{'holds' if self.holds else 'FAILS'} ({bound} {self.limit:g}{self.unit})"
        )
        spread = f"[{min(self.values):.3g} to {max(self.values):.3g}]" if len(self.values) > 1 else ""
        return f"{self.name:<62} {self.median:>7.3g}{self.unit:<4}{spread:<22} {verdict}\n    {self.detail}".rstrip()


def share_row(name, passes, limit=95):
    return Row(name, [100 * statistics.mean(passes)], limit, "%", f"{sum(passes)} of {len(passes)}", at_least=True)


def median_interval(values):
    """The order statistics that bound their median with 95% confidence."""
    ordered, rank = sorted(values), int(len(values) / 2 - 0.98 * len(values) ** 0.5)
    return ordered[rank - 1], ordered[-rank]


def interleave(rounds, **measures):
    """Each measure's results. The order turns each round, so that a machine whose speed drifts favours none."""
    names = list(measures)
    results = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(measures[name]())
    return results
