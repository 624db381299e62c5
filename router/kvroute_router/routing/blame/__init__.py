"""Whose fault a failure was, and what follows from that for workers and requests."""
