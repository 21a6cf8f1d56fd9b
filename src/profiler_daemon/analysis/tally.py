"""Amounts by step and by some key, such as a place in the code."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from profiler_daemon.formats.arrays import Floats, Ints, Mask

K = TypeVar("K", bound=Hashable)
L = TypeVar("L", bound=Hashable)


@dataclass
class Tally(Generic[K]):
    """`amounts[i]` fell to `keys[indices[i]]` in the step at `rows[i]`."""

    keys: Sequence[K]
    rows: Ints
    indices: Ints
    amounts: Floats
    weights: Floats | None = None  # How many steps each row stands for.

    @staticmethod
    def of(keys: Sequence[K], rows: Ints, indices: Ints, amounts: Floats) -> "Tally[K]":
        """What has the row or the index -1 is left out."""
        kept, size = (rows >= 0) & (indices >= 0), max(len(keys), 1)
        cells, places = np.unique(rows[kept].astype(np.int64) * size + indices[kept], return_inverse=True)
        return Tally(keys, cells // size, cells % size, np.bincount(places, amounts[kept], len(cells)).astype(float))

    @staticmethod
    def of_columns(columns: Mapping[K, Floats]) -> "Tally[K]":
        """From each key's amount in every step."""
        amounts = np.concatenate([np.zeros(0), *columns.values()])
        indices, rows = np.divmod(np.arange(len(amounts)), max(len(amounts) // max(len(columns), 1), 1))
        return Tally(list(columns), rows, indices, amounts)

    @staticmethod
    def joined(parts: Sequence["Tally[K]"]) -> "Tally[K]":
        """They have the same keys."""
        columns = (np.concatenate([getattr(each, name) for each in parts]) for name in ("rows", "indices", "amounts"))
        return dataclasses.replace(Tally.of(parts[0].keys, *columns), weights=parts[0].weights)

    def renamed(self, rename: Callable[[K], L]) -> "Tally[L]":
        return Tally(list(map(rename, self.keys)), self.rows, self.indices, self.amounts, self.weights)

    def means(self, steps: Mask) -> Floats:
        """For each key, over those steps."""
        weights = steps * (1.0 if self.weights is None else self.weights)
        found: Floats = np.bincount(self.indices, self.amounts * weights[self.rows], len(self.keys)) / max(
            weights.sum(), 1
        )
        return found
