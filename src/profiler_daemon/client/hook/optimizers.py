"""Which of a job's optimizers ends its steps."""

import weakref
from collections.abc import Callable
from typing import Any


class MainOptimizer:
    """The first one that steps, until it is freed or another has clearly taken over.

    Another takes over when it has trained more than twice as often in a row as any did between two steps of this one,
    and at least twice. So a warm-up's optimizer gives way, and a GAN's two do not take turns.
    """

    def __init__(self) -> None:
        self._main: Callable[[], object] = lambda: None
        self._others: dict[int, int] = {}  # By id: how often each has trained since the main one stepped.
        self._longest_run = 0

    def ends_step(self, optimizer: Any) -> bool:
        """Call each time that one has stepped."""
        main = self._main()
        if main is optimizer:
            if self._others:
                self._longest_run = max(self._longest_run, *self._others.values())
                self._others.clear()
            return True
        if main is not None:
            if not _has_gradient(optimizer):
                return False
            run = self._others[id(optimizer)] = self._others.get(id(optimizer), 0) + 1
            if run <= max(1, 2 * self._longest_run):
                return False
        self._main, self._longest_run = weakref.ref(optimizer), 0
        self._others.clear()
        return True


def _has_gradient(optimizer: Any) -> bool:
    return any(each.grad is not None for group in optimizer.param_groups for each in group["params"])
