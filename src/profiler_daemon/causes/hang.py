"""The job has stopped making steps. `hangs/` works out who waits for whom."""

from collections.abc import Iterator

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.causes.cause import Cause
from profiler_daemon.hangs.model import by_job
from profiler_daemon.hangs.verdict import judge


class Hang(Cause):
    name, title, colour = "hang", "Hung", "#c92a2a"
    is_part = False

    def of_all_runs(self, runs: list[Run]) -> Iterator[Finding]:
        owners = {id(run.snapshot): run for run in runs}
        for job in by_job([run.snapshot for run in runs if run.snapshot]):
            verdict = judge(job)
            run = owners[id(verdict.subject)]
            if not verdict.is_hung:
                for each in (each for each in job if not each.has_ended):
                    owners[id(each)].notes.append(f"Not hung: {verdict.message}")
                continue
            places, since = list(dict.fromkeys(verdict.places))[:5], max(each.time - each.idle for each in job)
            finding = Finding(run, self.name, [], 0, 0, None, verdict.title, verdict.evidence, verdict.advice)
            finding.where = [(place, 1 / len(places)) for place in places]
            finding.headline, finding.unix_ns, finding.details = verdict.headline, since, {"ranks": verdict.ranks}
            finding.is_of_job = run.identity.rank not in verdict.ranks and run.identity.rank is not None
            yield finding


CAUSE = Hang()
