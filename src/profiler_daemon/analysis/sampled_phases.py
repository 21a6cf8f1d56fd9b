"""Phases from stacks alone, for a journal, which has no ops."""

import re

import numpy as np

from profiler_daemon.analysis.phases import EVALUATING, SAVING, UPDATES, is_evaluating
from profiler_daemon.analysis.pooled import Pooled
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.places import Place, is_library, is_saving

_FEWEST_SAMPLES = 8
_EVALUATION_NAME = re.compile(r"(?:^|_)(eval|valid|val_|val$|test_(step|epoch|loop|model)|test$)", re.IGNORECASE)


def is_in_module(place: Place) -> bool:
    return place.file.endswith("torch/nn/modules/module.py")


def is_loading(place: Place) -> bool:
    return place.file.endswith("torch/utils/data/dataloader.py")


def _is_backward(place: Place) -> bool:
    return place.file.endswith("torch/autograd/graph.py") or (place.function == "backward" and "/torch/" in place.file)


def evaluating(pooled: Pooled) -> Mask:
    """In a trainer's loop for it, or in a function so named that was never seen to train."""
    code = pooled.code
    is_training = code.through(lambda place: _is_backward(place) or UPDATES.search(place.file))
    training = {place[:2] for node in np.flatnonzero(is_training[:-1]).tolist() for place in code.path(node)}

    def is_named(place: Place) -> bool:
        return (
            not is_library(place.file) and bool(_EVALUATION_NAME.search(place.function)) and place[:2] not in training
        )

    return pooled.through(lambda place: is_evaluating(place) or is_named(place))


def phase_times(pooled: Pooled) -> dict[str, Floats]:
    """The job timed `data` itself. The samples share out the rest."""
    data = np.nan_to_num(pooled.totals.column("data_us")).clip(0, pooled.steps.durs)
    among = pooled.is_stepping & ~pooled.through(is_loading) & (pooled.stacks.stacks >= 0)
    left, found, counts = among.copy(), {"data": data}, pooled.stacks.counts
    if counts[among & pooled.is_after_start].sum() < _FEWEST_SAMPLES:
        return found
    is_unsampled = pooled.share(among, among) == 0  # Such steps are taken to be like the others.
    for name, chosen in (
        (SAVING, pooled.through(is_saving)),
        (EVALUATING, evaluating(pooled)),
        ("backward", pooled.through(_is_backward)),
        ("forward", pooled.through(is_in_module)),
        ("optimizer", pooled.through(lambda place: UPDATES.search(place.file))),
    ):
        overall = counts[chosen & left & pooled.is_after_start].sum() / counts[among & pooled.is_after_start].sum()
        found[name] = (pooled.steps.durs - data) * np.where(is_unsampled, overall, pooled.share(chosen & left, among))
        left &= ~chosen
    return found | {"other": (pooled.steps.durs - np.sum(list(found.values()), axis=0)).clip(0)}
