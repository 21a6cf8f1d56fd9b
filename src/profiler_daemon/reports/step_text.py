"""How long steps took, what the slowest had more of, and where the usual step's time goes."""

from collections.abc import Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.analysis.phases import PHASES
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import counted, usual_steps
from profiler_daemon.analysis.wording import counted_noun
from profiler_daemon.reports.layout import shortened
from profiler_daemon.reports.lines import part_title
from profiler_daemon.reports.tail import find_tail

_LEAST_SHARE = 0.02
_FEWEST_SAMPLES = 20
_LONGEST_NAME = 50
_MOST_RUNS = 64  # Whose phases are averaged.
_MOST_FUNCTIONS, _MOST_OPS, _MOST_LEAVES = 4, 2, 2


def usual_step(runs: list[Run]) -> Iterator[tuple[str, str]]:
    """Each line's title and its text. Of several runs, functions are the first's."""
    runs = [run for run in runs if len(run.steps)]
    if not runs:
        return
    if len(runs) == 1 and (pod := runs[0].identity.pod):
        yield "Pod", f"{pod.with_container}, on {pod.node}"
    yield from _lengths(runs)
    if phases := _phases(runs[:_MOST_RUNS]):
        yield "The usual step", phases
    if functions := [each for each in runs[0].functions[:_MOST_FUNCTIONS] if each.share >= _LEAST_SHARE]:
        samples = runs[0].samples
        few = f", from only {counted_noun(samples, 'sample')}" if samples and samples < _FEWEST_SAMPLES else ""
        yield (
            f"By function{', in all steps' * bool(runs[0].life)}{few}",
            ", ".join(f"{each} {each.share:.0%}" for each in functions),
        )
    ops = [
        f"{each.op} is "
        + " and ".join(f"{leaf.share:.0%} {leaf.title}" for leaf in each.leaves[:_MOST_LEAVES] if leaf.share >= 0.1)
        for each in runs[0].native[:_MOST_OPS]
        if each.leaves[0].share >= 0.1 and each.samples >= _FEWEST_SAMPLES
    ]
    if ops:
        yield "In native code", "; ".join(ops)


def _phases(runs: list[Run]) -> str:
    """Their shares of the usual step, and of all steps for those that the usual one hardly has."""
    whole, in_usual, of_all = 0.0, dict.fromkeys(PHASES, 0.0), dict.fromkeys(PHASES, 0.0)
    for run in runs:
        weights = run.steps.weights * (counted(run.steps) if run.life else 1)
        usual, its_whole = usual_steps(run.steps) * weights, max((run.steps.durs * weights).sum(), 1e-9)
        whole += float((run.steps.durs * usual).sum())
        for name, values in run.steps.phases().items():
            in_usual[name] += float((values * usual).sum())
            of_all[name] += float((values * weights).sum() / its_whole) / len(runs)
    shares = {name: total / max(whole, 1e-9) for name, total in in_usual.items()}
    said = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_SHARE / 2)
    rare = ", ".join(f"{name} {of_all[name]:.0%}" for name in PHASES if of_all[name] >= _LEAST_SHARE > 2 * shares[name])
    return f"{said}. Of all steps: {rare}" if said and rare else said


def _lengths(runs: list[Run]) -> Iterator[tuple[str, str]]:
    """Of several runs, the tail is that of the one with the slowest step."""
    percentiles = step_percentiles([run.steps for run in runs])
    assert percentiles is not None
    yield "Step time", wording.percentiles(percentiles)
    run = max(runs, key=lambda run: run.steps.durs[counted(run.steps)].max())
    if not (tail := find_tail(run)) or not tail.extras:
        return
    parts = [f"{part_title(each.name)} {wording.signed(each.extra_us)}" for each in tail.extras if each.kind == "part"]
    costliest = {each.kind: each for each in reversed(tail.extras) if each.kind != "part"}
    places = [
        f"{each.place or shortened(each.name, _LONGEST_NAME)} {wording.signed(each.extra_us)}"
        for each in costliest.values()
    ]
    sentences = [
        f"{wording.signed(tail.extra_us)} against the median",
        ", ".join(parts),
        "In " * bool(places) + ", and in ".join(reversed(places)),
    ]
    which = f"{tail.steps:,} steps" if tail.steps > 1 else "step"
    yield f"The slowest {which}" + f" of {run.label}" * (len(runs) > 1), ". ".join(filter(None, sentences))
