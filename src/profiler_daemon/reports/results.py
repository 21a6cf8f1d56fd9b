"""What `report` and `compare` return to Python. docs/python.md lists the names that are public."""

import abc
import dataclasses
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from profiler_daemon.files import StrPath, write_whole
from profiler_daemon.reports import json_view, model, text

if TYPE_CHECKING:
    from profiler_daemon.reports.compare.model import Difference, Outcome, Setting, Verdict


@dataclass(frozen=True)
class Where:
    function: str
    file: str
    line: int
    share: float


@dataclass(frozen=True)
class Finding:
    """Each field is the key of that name in `report --json`."""

    cause: str
    message: str
    steps: list[int]
    extra_us: float
    every_step: bool
    step_us: float
    usual_us: float | None
    estimate: bool
    evidence: list[str]
    advice: str
    ops: list[str]
    where: list[Where]
    file: str
    host: str
    rank: int | None
    job: str | None = None
    time: str | None = None
    ranks: list[int] | None = None


class Result(abc.ABC):
    """It prints as the terminal's text, and a notebook shows its page."""

    notes: list[str]
    unread: list[str]  # Why each file or host that was left out could not be read.

    @abc.abstractmethod
    def __str__(self) -> str: ...

    @abc.abstractmethod
    def json_pieces(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def _page(self) -> bytes: ...

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found: dict[str, Any] = json.loads("".join(self.json_pieces()))
        return found

    def write_html(self, path: StrPath) -> None:
        """Write the page, as one file that works offline."""
        page = self._page()
        with write_whole(path) as file:
            file.write(page)

    def _repr_html_(self) -> str:
        """In a frame of its own, the page shares no styles, names or storage with the notebook."""
        import html

        style = "width: 100%; height: 800px; border: 0; background: #fff"
        page = html.escape(self._page().decode())
        return f'<iframe title="profiler-daemon" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


class Report(Result):
    """Why steps were slow."""

    def __init__(self, report: model.Report) -> None:
        self._report, self.notes, self.unread = report, report.all_notes(), report.unread

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """The largest first."""
        names = {field.name for field in dataclasses.fields(Finding)}
        found = []
        for keys in map(json_view.of_finding, self._report.findings):
            keys["where"] = [Where(**place) for place in keys.get("where", ())]
            found.append(Finding(**{name: value for name, value in keys.items() if name in names}))
        return found

    def __str__(self) -> str:
        return text.render(self._report)

    def json_pieces(self) -> Iterator[str]:
        return json_view.pieces(self._report)

    def _page(self) -> bytes:
        from profiler_daemon.reports.page import report_page

        return report_page(self._report)


class Comparison(Result):
    """Whether the second run's steps are slower than the first's, and where."""

    def __init__(self, outcome: "Outcome") -> None:
        self._outcome, self.notes, self.unread = outcome, outcome.notes, outcome.unread
        self.verdict: Verdict = outcome.verdict
        self.change: float = outcome.change
        self.interval: tuple[float, float] = outcome.interval
        self.too_few_steps: bool = outcome.too_few_steps
        self.differences: list[Difference] = outcome.differences
        self.setup: list[Setting] = outcome.setup

    def __str__(self) -> str:
        from profiler_daemon.reports.compare.text import render

        return render(self._outcome)

    def json_pieces(self) -> Iterator[str]:
        from profiler_daemon.reports.compare.json_view import of_outcome

        yield json.dumps(of_outcome(self._outcome), allow_nan=False) + "\n"

    def _page(self) -> bytes:
        from profiler_daemon.reports.page import comparison_page

        return comparison_page(self._outcome)
