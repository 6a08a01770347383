"""Records the probes that all the tasks of a checkpoint share."""
