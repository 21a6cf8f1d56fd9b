"""Runs `report --json` on each recorded run, and holds its findings against the job's own measurements."""

import contextlib
import gzip
import io
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Row, share_row
from benchmarks.scorecard.plan import IN_CODE
from profiler_daemon import cli

TOLERANCE = 20  # Percent.


@dataclass
class Outcome:
    name: str
    truth: list[dict]
    findings: list[dict]
    trouble: str = ""  # Why there is no report. It is a miss in every row that the run is in.

    @property
    def is_right(self):
        """With two faults, both are found, in any order."""
        found = [finding["cause"] for finding in self.findings]
        if self.trouble or not self.truth:
            return not self.trouble and not found
        function = self.truth[0].get("function")
        is_named = not function or function in [
            at["function"] for each in self.findings[:1] for at in each.get("where", ())[:1]
        ]
        return is_named and {each["cause"] for each in self.truth} <= set(found[:1] if len(self.truth) == 1 else found)

    @property
    def is_in_code(self):
        return len(self.truth) == 1 and self.truth[0].get("kind", self.truth[0]["cause"]) in IN_CODE

    @property
    def error(self):
        """Of the first finding's total time, in percent. A wrong cause has no right size."""
        if not self.is_right or self.truth[0]["total_us"] <= 0:
            return math.inf
        return abs(100 * _total(self.findings[0]) / self.truth[0]["total_us"] - 100)

    @property
    def is_miss(self):
        return not self.is_right or (len(self.truth) == 1 and not self.is_in_code and self.error > TOLERANCE)

    def __str__(self):
        if self.trouble:
            return f"{self.name}: {self.trouble}"
        planted = [_told(each["cause"], each["total_us"], each["extra_us"]) for each in self.truth]
        found = [_told(each["cause"], _total(each), each["steps"]) + _place(each) for each in self.findings]
        return f"{self.name}: planted {', '.join(planted) or 'nothing'}; found {', '.join(found) or 'nothing'}"


def _total(finding):
    return finding["extra_us"] * len(finding["steps"])


def _place(finding):
    return "".join(f" in {each['function']}" for each in finding.get("where", ())[:1])


def _told(cause, total_us, steps):
    return f"{cause} {total_us / 1e3:.0f} ms in {len(steps)} steps"


def _report(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        plain = Path(folder, path.stem)
        plain.write_bytes(gzip.decompress(path.read_bytes()))
        try:
            status = cli.main(["report", str(plain), "--json"])
        except SystemExit as error:
            status = error.code
    if status == 130:
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"status {status}: {' '.join(errors.getvalue().split())[-200:]}")
    return json.loads(output.buffer.getvalue())["findings"]


def _outcome(path):
    notes = json.loads(path.read_text())
    name = notes["run"]["name"]
    if "error" in notes:
        return Outcome(name, notes["run"]["plants"], [], f"not recorded: {notes['error']}")
    try:
        return Outcome(name, notes["truth"], _report(path.with_name(notes["file"])))
    except Exception as error:
        return Outcome(name, notes["truth"], [], f"the report failed: {error!r}")


def judge(folder, only=""):
    outcomes = [_outcome(path) for path in sorted(folder.glob("*.truth.json")) if re.search(only, path.name)]
    if not outcomes:
        raise SystemExit(f"{folder} holds no such run. Make some with `python -m benchmarks.scorecard record`.")
    healthy, singles, doubles = ([each for each in outcomes if len(each.truth) == count] for count in range(3))
    in_code, singles = [each for each in singles if each.is_in_code], [each for each in singles if not each.is_in_code]
    if in_code:
        yield share_row(
            "Scorecard: a fault in the code gets its cause and function", [each.is_right for each in in_code]
        )
        yield Row("Scorecard: median error of its size", [each.error for each in in_code], unit="%")
    if singles:
        yield share_row("Scorecard: the first finding is right", [each.is_right for each in singles])
        yield share_row(f"Scorecard: and its size is within {TOLERANCE}%", [not each.is_miss for each in singles])
        yield Row("Scorecard: median error of its size", [each.error for each in singles], TOLERANCE, "%")
    if doubles:
        yield share_row("Scorecard: both of two faults are found", [each.is_right for each in doubles], 100)
    if healthy:
        yield share_row("Scorecard: a healthy run gives no finding", [each.is_right for each in healthy])
    for cause in sorted({each.truth[0]["cause"] for each in singles}):
        own = [each for each in singles if each.truth[0]["cause"] == cause]
        right, sized = sum(each.is_right for each in own), sum(not each.is_miss for each in own)
        name = f"  {cause}: {right} of {len(own)} right, {sized} in size. Error"
        yield Row(name, [each.error for each in own], unit="%")
    misses = [str(each) for each in outcomes if each.is_miss]
    yield Row("Scorecard: misses", [len(misses)], detail="\n    ".join(misses))
