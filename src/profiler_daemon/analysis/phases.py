"""Which phase of training each stretch of a trace is in, from its ops alone and from its stacks.

An op that trains has a sequence number, and so does the node of the backward pass that it made. The model ran without
training wherever ops that multiply matrices have no such node.
"""

import re

import numpy as np

from profiler_daemon.analysis.profile import IS_RANGE, SEQUENCE, Trace
from profiler_daemon.analysis.slices import Cover, Grid, Slices
from profiler_daemon.analysis.step_code import StepCode
from profiler_daemon.analysis.step_marks import BACKWARD, LOADER, Marked
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.formats.chrome.events import STEP_PREFIX
from profiler_daemon.places import Place, is_library, is_saving

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "checkpoint", "other")
EVALUATING, SAVING = PHASES[4:6]

_OF_A_MODEL = re.compile(r"aten::(_?\w*(mm|matmul|linear|conv\w*|attention\w*|rnn\w*|lstm|gru|embedding\w*|einsum))$")
_OPTIMIZER = re.compile(r"Optimizer\.(step|zero_grad)#|ZeroRedundancyOptimizer")
_EVALUATES = re.compile(
    r"loops/(evaluation|prediction)_loop\.py:|/trainer\w*\.py:_?(evaluate|evaluation_loop|predict)$"
)
_EVALUATION_NAME = re.compile(r"(?:^|_)(eval|valid|val_|test|predict|generat|sampl)", re.IGNORECASE)
UPDATES = re.compile(r"torch/optim/(?!lr_scheduler)|torch/nn/utils/clip_grad|torch/amp/grad_scaler")
# Old traces file torch's own ranges with the ops, and name a node without its engine.
_OLD_RANGE = re.compile(rf"{STEP_PREFIX}|{LOADER.pattern}|{_OPTIMIZER.pattern}")
_OLD_NODE = re.compile(r"\w+Backward\d*$|torch::autograd::")
_AFTER_ALL_REDUCE = re.compile(r"torch\.distributed\.ddp\.reducer::")  # DDP waits for its ranks inside `backward()`.
_MANY_PASSES = 5  # Times the ops of a step's own forward pass. Less, in most steps, is a teacher or a frozen part.


def is_evaluating(place: Place) -> bool:
    return is_library(place.file) and bool(_EVALUATES.search(f"{place.file}:{place.function}"))


def find_phases(trace: Trace, ops: Slices, marked: Marked, code: StepCode) -> dict[str, Slices]:
    """Stretches that do not overlap, on the host. `ops` are the stepping process's. What is left is `other`."""
    ops = ops.only(IS_RANGE, SEQUENCE)
    own = ops[ops.threads == marked.thread]
    nodes = ops[ops.named(trace.names, lambda name: name.startswith(BACKWARD))]
    nodes = nodes or ops[ops.named(trace.names, _OLD_NODE.match)]
    loads, updates = (own[own.named(trace.names, each.match)] for each in (LOADER, _OPTIMIZER))
    # Lightning runs both passes inside the optimizer's step, whose own work begins when they have ended.
    ends = np.append(-np.inf, np.sort(nodes.ends))
    updates.starts = np.maximum(updates.starts, ends[np.searchsorted(ends, updates.ends, "right") - 1])

    real = own[(own.column(IS_RANGE) == 0) & ~own.named(trace.names, _OLD_RANGE.match)]
    tops = real.outermost()
    tops = tops[~(Cover(Slices.joined([nodes, loads, updates])).time(tops.starts, tops.ends) > tops.durs / 2)]
    of_model = tops.sums(real.starts[real.named(trace.names, _OF_A_MODEL.match)])
    # An op that makes no node has the number that the next node will get, so of each number the last op counts.
    numbered = real[np.isin(real.column(SEQUENCE), nodes.column(SEQUENCE)) & (tops.holding(real.starts) >= 0)]
    lasts = np.unique(numbered.column(SEQUENCE)[::-1], return_index=True)[1]
    trains = tops.sums(numbered.starts[::-1][lasts]) > 0
    if not trains.any():  # It does not train, or has no sequence numbers.
        trains = np.ones(len(tops), bool)

    edges = np.sort(np.concatenate([nodes.starts, updates.starts, marked.steps.starts]))
    untrained = _runs(tops[(of_model > 0) & ~trains], np.sort(np.append(edges, tops.starts[trains])))
    layers = {
        SAVING: code.spans(is_saving),
        EVALUATING: Slices.joined(
            [code.spans(is_evaluating), _evaluations(untrained, tops, of_model, trains, marked, code)]
        ),
        "data": loads,
        "backward": _runs(
            Slices.joined([nodes, ops[ops.named(trace.names, _AFTER_ALL_REDUCE.match)]]),
            np.sort(np.concatenate([tops.starts[trains], updates.starts, loads.starts, marked.steps.starts])),
        ),
        "forward": Slices.joined([_runs(tops[trains], np.sort(np.append(edges, loads.starts))), untrained]),
        "optimizer": Slices.joined([updates, code.spans(lambda place: bool(UPDATES.search(place.file)))]),
    }
    # An edge that a sample gave is a few milliseconds off, and one that an op gave is exact.
    exact = Slices.joined([layers["backward"], _runs(tops[trains], edges), updates])
    return _without_overlap(layers, exact)


def _runs(slices: Slices, breaks: Floats) -> Slices:
    """From the first to the last of those that no break comes between."""
    slices = slices.only()[np.argsort(slices.starts, kind="stable")]
    firsts = np.flatnonzero(np.diff(np.searchsorted(breaks, slices.starts, "right"), prepend=-1))
    return Slices.between(slices.starts[firsts], np.maximum.reduceat(slices.ends, firsts)) if len(slices) else Slices()


def _evaluations(runs: Slices, tops: Slices, of_model: Floats, trains: Mask, marked: Marked, code: StepCode) -> Slices:
    steps = marked.steps
    untrained, trained = (steps.sums(tops.starts, of_model * each) for each in (~trains, trains))
    named = Cover(code.spans(lambda place: bool(_EVALUATION_NAME.search(place.function))))
    is_named = named.time(runs.starts, runs.ends) > runs.durs / 2
    beyond = untrained - np.quantile(untrained, 0.25, method="lower")
    is_evaluation = (untrained >= _MANY_PASSES * np.median(trained)) | (beyond >= max(np.median(trained), 1))
    return runs[is_named | np.append(is_evaluation, False)[steps.holding(runs.starts)]]


def _without_overlap(layers: dict[str, Slices], exact: Slices) -> dict[str, Slices]:
    edges = np.concatenate([each for layer in layers.values() for each in (layer.starts, layer.ends)])
    grid, found = Grid(edges.min(initial=0), edges.max(initial=1), [edges, exact.starts, exact.ends]), {}
    is_free, is_exact = np.ones(len(grid.widths), bool), grid.within(exact) > 0
    for name, layer in layers.items():
        chosen = is_free & (grid.within(layer) > 0) & ~(is_exact & (name in (SAVING, EVALUATING)))
        cover = Cover(Slices.between(grid.edges[:-1], grid.edges[1:])[chosen])
        found[name], is_free = Slices.between(cover.starts, cover.ends), is_free & ~chosen
    return found
