"""Reports progress for a subscription that uses no perf events, so that its client still gets `clock` records."""

from profiler_daemon.daemon.loop import Callback, Timer
from profiler_daemon.daemon.sources.base import Context, Progress, Source, clock_packet


class TimerSource(Source):
    name = "timer"
    _timer: Timer | None = None

    @classmethod
    def is_wanted(cls, context: Context) -> bool:
        return context.tree is None and context.request.events is None

    def open(self) -> None:
        self._timer = self.context.shared.loop.call_later(0, lambda: self.context.report(Progress(clock_packet())))
        self._timer.period = self.context.request.interval

    def finish(self, done: Callback) -> None:
        self.close()
        done()
        # Not at once: every source is told to finish before the last poll.
        last = Progress(clock_packet(), is_last=True)
        self._timer = self.context.shared.loop.call_later(0, lambda: self.context.report(last))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
