"""Starts ranks from a notebook's cell, or from any other Python process."""
