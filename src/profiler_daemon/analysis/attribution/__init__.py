"""From a recording's samples, what any thread or device did in any interval."""
