"""Indexes the workers' caches and sends each request where it will run soonest."""
