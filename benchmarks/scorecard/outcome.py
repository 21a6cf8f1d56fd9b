"""Whether the findings on one run are right, and which of them are false."""

import math
from dataclasses import dataclass

STRONG = 0.5  # Of a step.
_LAG = 2  # Steps. A worker's delay is felt after its batch, and a quota's until its period ends.


@dataclass
class Outcome:
    run: dict
    truth: list[dict]  # For each planted fault, what the job measured.
    findings: list[dict]
    trouble: str = ""  # Why there is no report. The run then counts as wrong, and as having a false finding.

    @property
    def kind(self):
        return self.run["name"].partition("-")[0]

    @property
    def strength(self):
        """The share of a step that its strongest fault added."""
        return max((each["strength"] for each in self.truth), default=0)

    @property
    def false_findings(self):
        return [each for each in self.findings if not any(self._is_about(each, fault) for fault in self.truth)]

    @property
    def has_false(self):
        return bool(self.trouble or self.false_findings)

    @property
    def is_right(self):
        """The first finding is true, and the strongest fault is found, as is any other strong one."""
        if self.trouble or not self.truth:
            return not (self.trouble or self.findings)
        if not self.findings or self.findings[0] in self.false_findings:
            return False
        if self.run["ranks"] > 1 and self.findings[0]["cause"] != "straggler":
            return False
        return all(self._found(each) for each in self.truth if each["strength"] >= min(STRONG, self.strength))

    @property
    def size_error(self):
        """Of the first finding's total time, in percent. A wrong cause has no right size."""
        if not self.is_right or self.truth[0]["total_us"] <= 0:
            return math.inf
        return abs(100 * _total(self.findings[0]) / self.truth[0]["total_us"] - 100)

    def _found(self, fault):
        return any(each["cause"] == fault["cause"] and self._is_about(each, fault) for each in self.findings)

    def _is_about(self, finding, fault):
        """It has the fault's cause, its rank, its function if it has one, and mostly its steps."""
        if self.run["ranks"] > 1 and finding["rank"] != self.run["planted_rank"]:
            return False
        planted = {int(step) + lag for step in fault["extra_us"] for lag in range(_LAG + 1)}
        if 2 * len(planted.intersection(finding["steps"])) <= len(finding["steps"]):
            return False
        if finding["cause"] == "straggler":
            return finding["host_cause"] in (fault["cause"], "unexplained")
        return finding["cause"] == fault["cause"] and fault["function"] in ("", _function(finding))

    def __str__(self):
        if self.trouble:
            return f"{self.run['name']}: {self.trouble}"
        planted = [
            f"{_told(each['cause'], each['total_us'], each['extra_us'])} ({each['strength']:+.0%})"
            for each in self.truth
        ]
        found = [
            _told(each["cause"], _total(each), each["steps"])
            + f" in {_function(each)}" * bool(_function(each))
            + " (false)" * (each in self.false_findings)
            for each in self.findings
        ]
        return f"{self.run['name']}: planted {', '.join(planted) or 'nothing'}; found {', '.join(found) or 'nothing'}"


def _total(finding):
    return finding["extra_us"] * len(finding["steps"])


def _function(finding):
    return next((each["function"] for each in finding.get("where", ())), "")


def _told(cause, total_us, steps):
    return f"{cause} {total_us / 1e3:.0f} ms in {len(steps)} steps"
