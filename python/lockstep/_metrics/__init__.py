"""Metrics, and the loops that feed them."""
