"""The inference routes that all dialects share."""
