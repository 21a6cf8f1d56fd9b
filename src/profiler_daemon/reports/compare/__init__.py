"""Whether B's steps are slower than A's, and where. docs/compare.md has the method."""
