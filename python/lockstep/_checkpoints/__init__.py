"""Checkpoints, and published weights."""
