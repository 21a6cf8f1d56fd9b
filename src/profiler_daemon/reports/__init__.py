"""Why steps were slow: reading runs, splitting their steps, finding causes, and showing them."""
