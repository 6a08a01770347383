"""The batch engine: schedule, run, read out."""
