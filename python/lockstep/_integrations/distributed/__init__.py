"""The back end of `init_process_group("lockstep")`."""
