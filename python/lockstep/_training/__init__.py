"""`DataParallel`, and all that leads to it."""
