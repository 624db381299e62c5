"""The side of the proxy that talks to engines."""
