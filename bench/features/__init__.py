"""Each public feature of the Python package, beside what a user would call without Lockstep."""
