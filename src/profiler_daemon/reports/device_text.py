"""The GPU's summary, for the terminal."""

from collections.abc import Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.device.model import DeviceSummary
from profiler_daemon.analysis.run import Run
from profiler_daemon.reports.layout import shortened, wrapped
from profiler_daemon.reports.lines import part_title

_MOST_JOBS = 4
_MOST_KERNELS, _MOST_COPIES = 5, 3
_LONGEST_OP = 40
_LEAST_RATED_BYTES = 64 * 1024  # A smaller copy takes as long whatever its size.
_LEAST_REASON = 0.01


def summary(runs: list[Run], width: int) -> Iterator[str]:
    """Of many ranks, that of the one with the median busy share."""
    jobs: dict[object, list[tuple[Run, DeviceSummary]]] = {}
    for run in runs:
        if run.device:
            jobs.setdefault(run.file if run.identity.rank is None else run.group, []).append((run, run.device))
    for ranks in list(jobs.values())[:_MOST_JOBS]:
        ranks.sort(key=lambda each: each[1].busy_share)
        run, device = ranks[len(ranks) // 2]
        line = f"GPU{f' of {run.label}' * (len(runs) > 1)}: busy {device.busy_share:.0%}."
        if ranks[-1][1].busy_share - ranks[0][1].busy_share >= _LEAST_REASON:
            least, most = (f"{each.busy_share:.0%} (rank {its.identity.rank})" for its, each in (ranks[0], ranks[-1]))
            line += f" That is the median of {len(ranks):,} ranks, from {least} to {most}."
        exposures = [each.exposed_communication_share for _, each in ranks]
        if device.communication_share:
            whole, exposed = device.communication_share, device.exposed_communication_share
            line += f" Collectives {whole:.0%}, and {exposed:.0%} with no compute beside them."
            if max(exposures) - min(exposures) >= 5 * _LEAST_REASON:
                line += f" On the other ranks that is {min(exposures):.0%} to {max(exposures):.0%}."
        yield ""
        yield from wrapped(line, width, "", "  ")
        reasons = [
            f"{part_title(name)} {share:.0%}" for name, share in device.idle_shares.items() if share >= _LEAST_REASON
        ]
        yield from wrapped(", ".join(reasons), width, "  Idle: ", " " * 8)
        yield from _costliest(device, len(run.steps), width)


def _costliest(device: DeviceSummary, steps: int, width: int) -> Iterator[str]:
    def row(total_us: float, calls: int, name: str, ending: str) -> str:
        digits = int(calls % steps > 0 and calls < 10 * steps)
        start = f"{wording.duration(total_us / steps):>10} {calls / steps:>7,.{digits}f}  "
        return start + shortened(name, width - len(start) - len(ending)) + ending

    yield f"{'Per step':>10} {'Calls':>7}  Kernel or copy"
    for kernel in device.kernels[:_MOST_KERNELS]:
        op = (kernel.op or "").removeprefix("autograd::engine::evaluate_function: ")
        yield row(
            kernel.total_us,
            kernel.calls,
            kernel.name.removeprefix("void "),
            f", in {op}" * (0 < len(op) <= _LONGEST_OP),
        )
    for copies in device.copies[:_MOST_COPIES]:
        is_large = (copies.bytes or 0) >= _LEAST_RATED_BYTES * copies.calls
        rate = f", at {wording.bandwidth(copies.bytes_per_second)}" if copies.bytes_per_second and is_large else ""
        yield row(copies.total_us, copies.calls, copies.name, rate)
