"""The figures and phrases from which a cause makes its words, and the finding that holds them."""

from collections.abc import Callable, Mapping

import numpy as np

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import level, rising
from profiler_daemon.analysis.tally import K, Tally
from profiler_daemon.analysis.where import by_function
from profiler_daemon.analysis.wording import duration, listed, signed
from profiler_daemon.causes.cases import Case
from profiler_daemon.causes.cause import Cause
from profiler_daemon.formats.arrays import Floats, Mask

_MOST_OPS = 3
_LEAST_OP_SHARE = 0.08
_MOST_PLACES = 5
_LEAST_PLACE_SHARE = 0.02


class Facts:
    """Means over a case's steps, beside those of the usual steps."""

    def __init__(self, run: Run, case: Case, usual: Mask, causes: Mapping[str, Cause]) -> None:
        self.run, self.case, self._usual, self._causes = run, case, usual, causes
        self.extra = self.mean(case.extra)
        self.in_ops = self._in_ops()
        self.name_ops(self.extra)
        places = run.places.get(case.cause.name)
        self.where = (
            by_function(places, case.chosen, None if case.is_steady else usual)[:_MOST_PLACES] if places else []
        )

    def mean(self, values: Floats) -> float:
        rows = self.case.chosen & ~np.isnan(values)
        weights = self.run.steps.weights[rows]
        return float((values[rows] * weights).sum() / weights.sum()) if len(weights) else np.nan

    def of(self, measure: str) -> float:
        return self.mean(self.run.steps.measure(measure))

    def usual(self, values: Floats) -> float:
        return 0 if self.case.is_steady else level(values, self._usual)

    def compared(self, measure: str, show: Callable[[float], str]) -> str:
        """As in "16,900, against 12 usually". Empty if it was not measured."""
        values = self.run.steps.measure(measure)
        if np.isnan(now := self.mean(values)):
            return ""
        usual = self.usual(values)
        return show(now) + ("" if self.case.is_steady or np.isnan(usual) else f", against {show(usual)} usually")

    def shares(self, tally: Tally[K]) -> list[tuple[K, float]]:
        """The keys that have a share of what the case's steps had beyond the usual ones, the largest first."""
        amounts = (tally.means(self.case.chosen) - tally.means(self._usual) * (not self.case.is_steady)).clip(0)
        shares = (amounts / max(amounts.sum(), 1e-9)).round(3)
        found = [
            (key, share) for key, share in zip(tally.keys, shares.tolist(), strict=True) if share >= _LEAST_PLACE_SHARE
        ]
        return sorted(found, key=lambda each: (-each[1], str(each[0])))

    def mostly_at(self, after_ops: bool = False) -> str:
        if not self.where:
            return ""
        site, share, *_ = self.where[0]
        return (
            f"{'Called from' if after_ops else 'Mostly in'} {site.place}."
            if share >= 0.5
            else f"{share:.0%} of it is in {site.place}."
        )

    def at(self) -> str:
        """To end a title, as in " in post (train.py:21), called from train (train.py:64)"."""
        if not self.where:
            return ""
        site, share, *_ = self.where[0]
        if share < 0.6 and len(self.where) > 1:
            return " in " + listed([f"{each.site.place} ({each.share:.0%})" for each in self.where[:2]])
        return f" in {site.place}" + f", called from {site.caller}" * bool(
            site.caller and site.caller.function != "<module>"
        )

    def by_line(self) -> str:
        lines = self.where[0].lines if self.where and self.case.cause.is_of_the_code else []
        return sentence("By line: {}.", listed([f"{share:.0%} at {line}" for line, share in lines]))

    def leaf(self) -> str:
        return f"Much of it is inside {self.where[0].leaf}." if self.where and self.where[0].leaf else ""

    def growth(self) -> str:
        """Empty unless it rises steadily."""
        steps, chosen = self.run.steps, self.case.chosen
        if (line := rising(self.case.extra[chosen], steps.numbers[chosen])) is None:
            return ""
        first, last = steps.numbers[chosen][[0, -1]]
        each, start, end = (duration(value) for value in ((line[1] - line[0]) / (last - first), *line))
        return f"It grows with each step, by {each}: from {start} in step {first} to {end} in step {last}."

    def witnesses(self, kind: str) -> list[str]:
        """Those that account for a good share of the finding."""
        amounts = {
            each.name: self.mean(each.amounts) - self.usual(each.amounts)
            for each in self.run.witnesses
            if each.kind == kind
        }
        ranked = sorted(amounts, key=lambda name: -amounts[name])
        return [name for name in ranked[:3] if amounts[name] >= 0.2 * self.extra]

    def _in_ops(self) -> Floats:
        """For each op name, how much more of the cause fell in it than usually."""
        case, count = self.case, len(self.run.ops.names)
        if (hits := self.run.hits.get(case.cause.name)) is None:
            return np.zeros(0)
        amounts, usual = (
            np.bincount(hits.names[rows[hits.rows]], hits.amounts[rows[hits.rows]], count) / rows.sum()
            for rows in (case.chosen, self._usual)
        )
        found: Floats = (amounts - usual * (not case.is_steady)).clip(0)
        return found

    def name_ops(self, whole: float) -> None:
        """Chooses `ops`, by their share of the `whole`. Call it again if the cause's hits are not in microseconds."""
        worst = np.lexsort((np.array(self.run.ops.names[: len(self.in_ops)], object), -self.in_ops.round()))[:_MOST_OPS]
        worst = worst[self.in_ops[worst] > _LEAST_OP_SHARE * whole]
        self.ops = [self.run.ops.names[index] for index in worst.tolist()]
        self._ops_share = float(self.in_ops[worst].sum()) / max(whole, 1e-9)

    def mostly_in(self) -> str:
        if self.ops and self._ops_share < 0.5:
            return f"{self._ops_share:.0%} of that is in {listed(self.ops)}."
        return f"Mostly in {listed(self.ops)}." * bool(self.ops)

    def interrupted(self) -> str:
        steps = self.run.steps
        running = ("on_cpu", *(name for name, each in self._causes.items() if each.is_on_cpu))
        on_cpu = np.sum([steps.part(name) for name in running], axis=0)
        is_same = not self.case.is_steady and abs(self.mean(on_cpu) - self.usual(on_cpu)) <= 0.2 * self.usual(on_cpu)
        verb, ending = "were" if len(self.ops) > 1 else "was", ", not slow" * is_same
        ops = f"{listed(self.ops)} {verb} interrupted{ending}." * bool(self.ops)
        return f"Time on CPU is unchanged{': ' if ops else '.'}{ops}" if is_same else ops

    def worst(self) -> str:
        """A mean would hide it."""
        row = int(np.where(self.case.chosen, self.case.extra, -np.inf).argmax())
        least, most = self.case.extra[self.case.chosen].min(), self.case.extra[row]
        if self.case.is_steady:
            return f"It varies from {duration(least)} to {duration(most)} a step." * bool(most - least > self.extra)
        if most < 3 * self.extra:
            return ""
        return f"The worst was step {self.run.steps.numbers[row]}, at {signed(most)}."

    def finding(self) -> Finding:
        case, steps = self.case, self.run.steps
        words = case.cause.describe(self)
        is_placed = not self.where or str(self.where[0].site.place) in " ".join([words.title, *words.evidence])
        place = self.mostly_at(bool(self.ops) and self.mostly_in() in words.evidence) * (
            case.cause.is_of_the_code and not is_placed
        )
        finding = Finding(
            self.run,
            case.cause.name,
            [],
            self.extra,
            self.mean(steps.durs),
            None if case.is_steady else level(steps.durs, self._usual),
            words.title + ", by estimate" * words.is_estimate,
            list(filter(None, [*words.evidence, place, self.by_line(), self.growth() or self.worst()])),
            words.advice,
            self.ops,
            words.is_estimate,
            case.chosen,
            where=[(each.site.place, each.share) for each in self.where],
            busy_share=steps.busy_share(case.chosen),
        )
        finding.name_steps()
        return finding


def sentence(template: str, value: str) -> str:
    """Empty if the value is."""
    return template.format(value) if value else ""
