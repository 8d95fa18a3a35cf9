"""Jobs, groups and their collectives."""
