"""The kinds of array that hold columns, and the values that a column of measurements may hold."""

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

LARGEST_MEASURE = 1e30  # No counter comes near it, and sums of such values cannot overflow.


def plausible(values: Floats) -> Floats:
    """With NaN for each value that no measurement can have."""
    return np.where(np.abs(values) < LARGEST_MEASURE, values, np.nan)
