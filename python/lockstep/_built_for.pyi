# The build writes this module.
VERSION: str
TORCH: str
CUDA: str
"""Its major version, or empty."""
