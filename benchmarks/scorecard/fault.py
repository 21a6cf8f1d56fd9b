"""What a fault can do to a job. Where it can, it times its own piece of the step."""

import time


def timed(work, *arguments, clock=time.perf_counter):
    start = clock()
    work(*arguments)
    return clock() - start


def cpu_timed(work, *arguments):
    """Without the waits that a second fault adds to it."""
    return timed(work, *arguments, clock=time.thread_time)


class Fault:
    method = "the piece's wall time"
    function = ""  # That the finding must name first.
    is_on_cpu = False  # Its piece spends a quota.

    def __init__(self, plant, run):
        self.plant, self.run = plant, run
        self.is_on = False

    def surround(self, stack, gpu):
        """In the recorder, which outlives the job: what must be cleaned up, or must not be the job's child."""

    def enter(self):
        """In the job, before it has threads."""

    def prepare(self, job):
        """Once the length of a healthy step is known."""
        self.extra = job.usual * self.plant.strength

    def switch(self, is_on):
        self.is_on = is_on

    def resize(self, batch):
        return batch

    def before(self):
        """Ahead of the forward pass. Returns the seconds that its piece took."""
        return 0.0

    def after(self):
        """The same, between the backward pass and the optimizer."""
        return 0.0

    def counters(self):
        """Running totals, in seconds, whose rise in each step is kept."""
        return {}

    def cost(self, step, piece):
        """The figure of a step whose rise over unplanted steps is the truth."""
        return piece
