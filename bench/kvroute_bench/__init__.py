"""Traces, the live load generator and the virtual-time simulator."""
