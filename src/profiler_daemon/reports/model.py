"""What a report holds."""

from dataclasses import dataclass, field

from profiler_daemon.analysis.run import Finding, Run


@dataclass
class Report:
    runs: list[Run]
    findings: list[Finding]  # The largest first.
    notes: list[str] = field(default_factory=list)  # Those that are of no one run.
    unread: list[str] = field(default_factory=list)  # Why each file that was left out could not be read.

    def all_notes(self) -> list[str]:
        """Each once, with whose it is unless it is everyone's."""
        owners: dict[str, list[Run]] = {}
        for run in self.runs:
            for note in dict.fromkeys(run.notes):
                owners.setdefault(note, []).append(run)
        found = [*(f"Left out: {why}" for why in self.unread), *self.notes]
        for note, runs in owners.items():
            more = f" and {len(runs) - 1:,} more" * (len(runs) > 1)
            found.append(note if len(runs) == len(self.runs) else f"{runs[0].label}{more}: {note}")
        return found
