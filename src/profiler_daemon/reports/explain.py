"""From a profile to a run: its steps, split into parts, with each cause's claim made."""

import numpy as np

from profiler_daemon.analysis.device import unseen
from profiler_daemon.analysis.device.summary import summarize
from profiler_daemon.analysis.moments import Moments
from profiler_daemon.analysis.op_times import OpTimes
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.analysis.profile import Profile, Role, Trace
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.sampled_phases import phase_times
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.split import split_moments
from profiler_daemon.analysis.states import States, total_time
from profiler_daemon.analysis.step_marks import WHOLE_TRACE, Marked, mark_steps
from profiler_daemon.analysis.step_series import select
from profiler_daemon.analysis.step_totals import Totals, has_pool
from profiler_daemon.analysis.steps import ON_DISK, PHASE, RUNNABLE, Steps, counted, excess, level, usual_steps
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.where import by_function
from profiler_daemon.analysis.witnesses import explained_share, find_witnesses
from profiler_daemon.causes import CAUSES, RUNNING_PARTS
from profiler_daemon.causes.cause import Inputs
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.events import ENERGY_KEY
from profiler_daemon.jobs import STEP, STEPPING_THREAD
from profiler_daemon.reports import caveats

_UTILIZATION = "*_utilization_ratio"


def explain(profile: Profile, range_name: str | None = None, *, by_step: bool = False) -> Run:
    """`range_name` names a trace's steps. `by_step` also keeps each step's ops."""
    no_steps = Steps(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    run = Run(profile.file, profile.steps or no_steps, profile.origin, profile.identity, profile.step_source)
    run.series, run.notes, run.is_cut_short = profile.series, list(profile.notes), profile.is_cut_short
    run.device, run.settings, run.shapes = profile.device, profile.settings, profile.shapes
    run.lost_steps = profile.coverage.lost_steps if profile.coverage else None
    run.life, run.snapshot = profile.life, profile.snapshot
    if profile.steps is not None or not (profile.trace or len(profile.spans_of(STEP.name))):
        return run
    if profile.trace is None:
        inputs = _of_recording(profile, run)
    elif marked := mark_steps(profile, profile.trace, range_name):
        inputs = _of_trace(profile, profile.trace, marked, run)
    else:
        run.notes.append(
            "It has no CPU ops, so no steps: the job ran none, as when it hangs, or the CPU activity was off."
        )
        return run
    _claim_steps(run, inputs)
    run.witnesses, run.remarks = [*run.witnesses, *inputs.witnesses], inputs.remarks
    if inputs.device:
        run.device = summarize(inputs.device, run.steps, _idle_parts(run.steps))
        run.costs.kernels = inputs.device.work_by_step()
    if inputs.ops:
        run.ops, run.ops_by_step = inputs.ops.totals(), inputs.ops.totals(by_step=True) if by_step else None
        run.costs.ops = inputs.ops.costs()
    run.findings = [finding for cause in CAUSES.values() for finding in cause.of_whole_run(run, inputs)]
    run.notes += [*inputs.notes, *caveats.of_run(run, inputs)]
    return run


def _of_trace(profile: Profile, trace: Trace, marked: Marked, run: Run) -> Inputs:
    traced = Traced(profile, trace, marked)
    run.identity.pid, run.step_source = traced.pid if isinstance(traced.pid, int) else None, marked.source
    own, timed = profile.states_of(traced.pid, traced.tid), traced.steps
    split = split_moments(traced, _claim_moments, {part for cause in CAUSES.values() for part in cause.op_parts})
    steps = run.steps = Steps(marked.numbers, timed.starts, timed.durs, split.parts, split.measures)
    steps.measures |= {f"{PHASE}{name}_us": times for name, times in traced.phase_times().items()}
    if traced.device:
        steps.measures |= traced.device.timeline.measures(marked.steps, timed)
    else:
        _mark_unseen_device(profile, steps)
    for name, state, roles in (
        ("wanted_us", "runnable", tuple(Role)),
        ("children_cpu_us", "on_cpu", (Role.CHILD, Role.DATALOADER_WORKER)),
        ("workers_cpu_us", "on_cpu", (Role.DATALOADER_WORKER,)),
    ):
        states = (each.states for each in profile.threads_of(*roles))
        steps.measures[name] = total_time(states, state, steps.starts, steps.ends)
    steps.measures[ENERGY_KEY] = marked.steps.column(ENERGY_KEY)
    has_states = any(np.any(each.shares()) for each in own)
    is_split = has_states or _split_by_totals(profile.spans_of(STEP.name), steps)
    steps.measures["ebpf_share"] = explained_share(own, steps)
    run.witnesses = list(find_witnesses(own, steps))
    if marked.source == WHOLE_TRACE:
        run.notes.append("It shows no step, so all of it counts as one. Unless the job hung, name a range with --step.")
    run.notes += caveats.of_trace(profile, steps, is_split)
    usual, run.code, run.stepping_thread = usual_steps(steps), traced.code.code, traced.code.thread
    if parts := {name: tally for name, tally in split.places.items() if name in steps.parts}:
        running = [tally for name, tally in parts.items() if name in RUNNING_PARTS]
        run.costs.sites = Tally.joined(list(parts.values()))
        run.costs.sites_running = Tally.joined(running) if running else None
        run.functions = by_function(run.costs.sites, usual)
    run.samples = len(traced.code.samples.times) if traced.code.code else None
    run.native = traced.native.by_op() if traced.native else []
    ops = OpTimes(profile, traced.ops, marked.steps, split.of_ops, traced.op_costs())
    return Inputs(profile, usual, marked.steps, ops, traced=traced, places=split.places)


def _claim_moments(moments: Moments) -> None:
    for cause in CAUSES.values():
        cause.claim_moments(moments)


def _claim_totals(steps: Steps, details: dict[str, Floats]) -> None:
    totals = Totals(steps, details)
    for cause in CAUSES.values():
        cause.claim_totals(totals)


def _split_by_totals(reported: Slices, steps: Steps) -> bool:
    """Without thread states, an attached job's own totals divide the time that the device left."""
    if not len(reported):
        return False
    reported = reported[np.argsort(reported.starts)]
    middles = steps.starts + steps.durs / 2
    nearest = reported[(np.searchsorted(reported.starts, middles) - 1).clip(0)]
    is_matched = (nearest.starts <= middles) & (middles <= nearest.ends)
    totals = Steps(steps.numbers, nearest.starts, nearest.durs)
    details = {key: np.where(is_matched, column, np.nan) for key, column in nearest.columns.items()}
    is_sampled = "sampled_states_us" in steps.measures
    if steps.has_kernels and not is_sampled:  # The trace says when the device waited for data.
        details.pop("data_us", None)
    _claim_totals(totals, details)
    if is_sampled:  # Samples say when it slept, and cannot say when it waited for a CPU.
        awake = np.maximum(totals.durs - totals.part("blocked"), 1e-9)
        steps.move(RUNNABLE, totals.part(RUNNABLE) * steps.part("on_cpu") / awake, "on_cpu")
    elif steps.has_kernels:  # The stepping thread's sleep is autograd's.
        idle = steps.part("unmeasured") / np.maximum(totals.durs, 1e-9)
        for name in sorted(totals.parts.keys() - {"on_cpu", "blocked", "unmeasured"}):
            steps.move(name, totals.parts[name] * idle, "unmeasured")
    else:
        host = steps.durs - steps.part("device") - steps.part("collective")
        kept = {name: steps.part(name) for name in ("device", "collective")}
        steps.parts = {name: part * host / np.maximum(totals.durs, 1e-9) for name, part in totals.parts.items()}
        steps.parts |= {name: steps.part(name) + part for name, part in kept.items()}
    steps.measures |= {name: values for name, values in totals.measures.items() if name != "profiled"}
    return True


def _of_recording(profile: Profile, run: Run) -> Inputs:
    reported = profile.spans_of(STEP.name)
    steps = run.steps = Steps(reported.column(STEP.unit).astype(np.int64), reported.starts, reported.durs)
    run.step_source = "the attached job's steps"
    _mark_unseen_device(profile, steps)
    _claim_totals(steps, reported.columns)
    if np.isfinite(loading := reported.column("data_us")).all():
        steps.measures[f"{PHASE}data_us"] = loading
    threads = profile.threads_of(Role.JOB)
    if main := [each.states for each in threads if each.is_main]:
        _add_states(steps, main, [each.states for each in threads if not each.is_main])
    run.notes += caveats.of_recording(steps, profile.life is not None)
    if not (life := profile.life):
        return Inputs(profile, usual_steps(steps), reported.only())
    steps.counts, steps.lasts = life.counts, life.lasts
    inputs = Inputs(profile, usual_steps(steps), reported.only())
    if profile.stacks and len(profile.stacks.counts):
        _claim_samples(run, inputs, Pooled(steps, reported, life, profile.stacks))
    return inputs


def _claim_samples(run: Run, inputs: Inputs, pooled: Pooled) -> None:
    for cause in CAUSES.values():
        cause.claim_samples(pooled)
    run.steps.measures |= {f"{PHASE}{name}_us": times for name, times in phase_times(pooled).items()}
    run.costs.sites = pooled.tally(pooled.is_stepping)
    run.costs.sites_running = pooled.tally(pooled.is_stepping & pooled.is_running)
    run.functions = by_function(run.costs.sites, counted(run.steps))
    run.code, run.stepping_thread = pooled.code, STEPPING_THREAD
    run.samples = int(pooled.stacks.counts[pooled.is_stepping & pooled.is_after_start].sum())
    inputs.pooled, inputs.places, inputs.witnesses = pooled, pooled.places, pooled.witnesses


def _add_states(steps: Steps, main: list[States], others: list[States]) -> None:
    """What a recording that was made with --pid has besides the totals."""
    steps.move(ON_DISK, total_time(main, "disk", steps.starts, steps.ends), "blocked")
    steps.measures["ebpf_share"] = explained_share(main, steps)
    if others and has_pool(steps):
        waits = [total_time([each], "runnable", steps.starts, steps.ends) for each in others]
        steps.measures["pool_waits_us"] = np.max(waits, axis=0)


def _claim_steps(run: Run, inputs: Inputs) -> None:
    steps, workers = run.steps, [each for each in inputs.profile.owners if each.role is Role.DATALOADER_WORKER]
    steps.measures["workers"] = np.full(len(steps), len(workers))
    for cause in CAUSES.values():
        cause.measure(steps, inputs)
    _spin_to_runnable(steps, inputs)
    for cause in CAUSES.values():
        if (hits := cause.claim_steps(steps, inputs)) is not None:
            run.hits[cause.name] = hits
    if steps.has_unseen_device:
        unseen.claim_device_time(steps, inputs.usual, inputs.series(_UTILIZATION))
    for cause in CAUSES.values():
        cause.claim_device(steps, inputs)
        if places := cause.places(inputs):
            run.places[cause.name] = places
        if calls := cause.calls(inputs):
            run.calls[cause.name] = calls
    steps.parts = {name: part for name, part in steps.parts.items() if part.any()}


def _spin_to_runnable(steps: Steps, inputs: Inputs) -> None:
    """The stepping thread spins while a thread that shares its op waits for a CPU."""
    waits = np.nan_to_num(steps.measure("pool_waits_us"))
    most = level(waits, inputs.usual) + excess(steps.part("on_cpu"), inputs.usual).clip(0)
    steps.move(RUNNABLE, np.minimum(waits, most), "on_cpu")


def _mark_unseen_device(profile: Profile, steps: Steps) -> None:
    if len(steps) and (utilization := select(profile.series, _UTILIZATION)):
        unseen.measure(steps, utilization)


def _idle_parts(steps: Steps) -> dict[str, Floats]:
    """How long a traced device was idle in each part."""
    found = {name: CAUSES[name].idle_time(steps) if name in CAUSES else part for name, part in steps.parts.items()}
    on_host = (steps.part("collective") - steps.measure("exposed_collective_us")).clip(0)
    return found | {"device": np.zeros(len(steps)), "collective": on_host}
