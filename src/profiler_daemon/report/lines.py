"""The lines that make a finding add up to its headline, for the terminal and the page."""

from collections.abc import Collection, Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.run import Finding
from profiler_daemon.causes import CAUSES

_LEAST_REMAINDER = 0.005  # Of the finding's total. Less is lost in the rounding of the other lines.


def other_lines(finding: Finding, said: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """The size and the title of what else its steps paid for, but for the causes that are `said` already."""
    if finding.usual_us is None:
        return
    for cause, amount in sorted(finding.other_us.items(), key=lambda line: -line[1]):
        if cause not in said:
            yield wording.signed(amount), CAUSES[cause].title
    if abs(finding.remainder_us) >= _LEAST_REMAINDER * abs(finding.step_us - finding.usual_us):
        yield wording.signed(finding.remainder_us), "unexplained"
