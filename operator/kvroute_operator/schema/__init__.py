"""Generates the CRD and its reference page: `python -m kvroute_operator.schema`."""
