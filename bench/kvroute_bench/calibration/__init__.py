"""Measures one idle engine over HTTP, and fits a timing profile to it."""
