"""The step waited for a batch while the DataLoader itself waited."""

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.profile import ON_CPU_SERIES, Role
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import LOADING, RUNNABLE
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cause import Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.workers import WorkerCause, worker_places


class DataLoaderWait(WorkerCause):
    name, title, colour = "dataloader_wait", "DataLoader waiting", "#e2b714"
    steady_share = 0.15
    columns = {"workers_disk_us": "workers_disk_us"}
    series = (Shown(ON_CPU_SERIES, role=Role.DATALOADER_WORKER), Shown("process_read_bytes"))

    def claim_moments(self, moments: Moments) -> None:
        moments.move(RUNNABLE, moments.awaiting_workers * moments.workers.runnable, "blocked")
        moments.move(self.name, moments.awaiting_workers, "blocked")
        moments.measures["workers_disk_us"] = moments.parts[self.name] * moments.workers.disk

    def claim_totals(self, totals: Totals) -> None:
        totals.steps.move(self.name, totals.steps.part(LOADING), LOADING)

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        return worker_places(inputs, is_running=False) or super().places(inputs)

    def describe(self, facts: Facts) -> Words:
        on_disk, used = facts.of("workers_disk_us"), facts.of("workers_cpu_us")
        return Words(
            "Waiting for a DataLoader that was itself waiting",
            [
                f"Its workers were on CPU for only {duration(used)} a step." if used > 0 else "",
                f"They waited {duration(on_disk)} for the disk." if on_disk >= 0.2 * facts.extra else "",
            ],
            "Set num_workers, so that it waits beside the training."
            if facts.of("batches_without_workers") > 0
            else "Look at the storage or service that it reads. A larger num_workers hides latency.",
        )


CAUSE = DataLoaderWait()
