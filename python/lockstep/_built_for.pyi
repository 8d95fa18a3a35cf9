# The build writes this module.
VERSION: str
TORCH: str
CUDA: bool
