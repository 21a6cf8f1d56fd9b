"""Whether a job is stuck, and who waits for whom. The daemon's rules use it too, so it needs no numpy."""
