"""From what is in the cluster to what should be, and the status that says so. No I/O."""
