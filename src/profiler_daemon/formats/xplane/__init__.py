"""XProf's file format: traces converted to it, and recordings merged into it."""
