"""Jobs with an output path, a lock or a cluster."""
