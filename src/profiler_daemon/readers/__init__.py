"""Making a `Profile` from each kind of input."""
