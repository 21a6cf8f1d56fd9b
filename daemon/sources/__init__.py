"""The sources that follow one subscription's job. `base` has the interface, and `registry` the list."""
