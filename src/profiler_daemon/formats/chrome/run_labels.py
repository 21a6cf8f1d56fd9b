"""Names of the empty range with which a capture by `run` begins, and which says how its steps were chosen."""

BY_NAME = "profiler-daemon run --step "  # And the name.
BY_DURATION = "profiler-daemon run --duration"
