"""kvroute's speed targets, measured beside its peers. Run `python -m benchmarks --help`."""
