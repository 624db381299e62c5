"""A simulated engine that speaks a real engine's wire."""
