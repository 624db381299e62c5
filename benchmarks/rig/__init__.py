"""Processes, simulated workers and load, all on loopback."""
