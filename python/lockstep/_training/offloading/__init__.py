"""Keeps one copy of the frozen weights on the host. See Note [Offloaded weights] in the core."""
