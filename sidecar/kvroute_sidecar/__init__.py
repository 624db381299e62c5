"""Mirrors one engine's KV cache and load, and publishes them to the routers."""
