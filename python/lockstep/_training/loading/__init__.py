"""Gives each rank its part of each global batch."""
