"""Each file format that we read or write. Nothing here knows what a step or a cause is."""
