"""The lines that make a finding add up to its headline, for the terminal and the page."""

from collections.abc import Collection, Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.run import Finding
from profiler_daemon.causes import CAUSES, PARTS

# Of the finding's total: a remainder that is always shown, and one that is shown if the headline's digits miss it.
_LARGE_REMAINDER, _SMALL_REMAINDER = 0.005, 0.001


def part_title(part: str) -> str:
    return PARTS[part].title if part in PARTS else part  # A table of a later release may have others.


def other_lines(finding: Finding, said: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """The size and the title of what else its steps paid for, but for the causes that are `said` already."""
    if finding.usual_us is None:
        return
    for cause, amount in sorted(finding.other_us.items(), key=lambda line: -line[1]):
        if cause not in said:
            yield wording.signed(amount), CAUSES[cause].title
    total, remainder = finding.step_us - finding.usual_us, finding.remainder_us
    least = _LARGE_REMAINDER if wording.signed(total) == wording.signed(total - remainder) else _SMALL_REMAINDER
    if abs(remainder) >= least * abs(total):
        are_parts = all(CAUSES[cause].is_part for cause in (finding.cause, *finding.other_us))
        yield wording.signed(remainder), "unexplained" if are_parts else "the rest"
