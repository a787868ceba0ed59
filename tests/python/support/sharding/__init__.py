"""Groups of processes, and the sharded collections that they train."""
