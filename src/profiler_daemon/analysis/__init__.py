"""`Profile`, the one model of what happened, and what is worked out from it. Nothing here names a cause."""
