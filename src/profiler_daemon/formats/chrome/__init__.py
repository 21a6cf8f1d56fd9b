"""Chrome's trace format, as Kineto writes it."""
