"""What Lockstep adds to other libraries."""
