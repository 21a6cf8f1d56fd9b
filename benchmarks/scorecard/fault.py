"""What a fault can do to a job. Where it can, it times its own piece of the step."""

import time


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


class Fault:
    method = "the piece's wall time"
    function = ""  # That the finding must name first.
    least = 0.35  # One that adds less than this share of a step did not take, and is planted again.

    def __init__(self, plant, run):
        self.plant, self.run = plant, run
        self.is_on = False

    def surround(self, stack, gpu):
        """In the recorder, which outlives the job: what must be cleaned up, or must not be the job's child."""

    def enter(self):
        """In the job, before it has threads."""

    def prepare(self, job):
        """Once the length of a healthy step is known."""
        self.extra = job.usual * (self.plant.strength - 1)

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

    def cost(self, step, piece):
        """The figure of a step whose rise over unplanted steps is the truth."""
        return piece
