"""What a GPU did, from a trace's kernels, and what can be said of one without them."""
