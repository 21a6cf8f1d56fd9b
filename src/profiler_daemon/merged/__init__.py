"""Writing a merged trace: counts on its ops, tracks for a viewer, and the `Profile` as data."""
