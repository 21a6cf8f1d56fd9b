"""How long to wait before trying again. A job imports it too, so it uses no library."""


class Backoff:
    """Delays in nanoseconds, which double from `first` up to `longest`."""

    def __init__(self, first: int, longest: int) -> None:
        self._first = self._delay = first
        self._longest = longest

    def next_delay(self, at_least: int = 0) -> int:
        """Call after each failure. Later delays double from `at_least`, if that is longer."""
        delay = min(max(self._delay, at_least), self._longest)
        self._delay = 2 * delay
        return delay

    def reset(self) -> None:
        self._delay = self._first
