"""Where page faults fell among a trace's ops, for the causes that tell whose they are."""

import numpy as np

from profiler_daemon.analysis.op_times import OpTimes
from profiler_daemon.formats.arrays import Floats, Mask

GROWN = 1.1  # Inputs or calls that are this many times the usual.
# A fault, with its page's zeroing and freeing, costs under 1 µs on bare metal and several in a VM.
MIN_FAULT_US, MAX_FAULT_US = 0.5, 7.0


def faults_in_usual_ops(ops: OpTimes, usual: Mask) -> Floats:
    """For each step, in the ops that it ran as often as the usual steps did, and on no larger inputs."""
    is_usual = (ops.growth(usual) < GROWN) & (ops.calls <= np.median(ops.calls[usual], axis=0))
    found: Floats = (ops.faults * is_usual).sum(axis=1)
    return found
