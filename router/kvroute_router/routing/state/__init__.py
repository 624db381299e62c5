"""What choices read."""
