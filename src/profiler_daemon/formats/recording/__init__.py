"""A recording: the socket's stream, saved."""
