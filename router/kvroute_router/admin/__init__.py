"""The admin port: probes, metrics, status, explanations and the dashboard."""
