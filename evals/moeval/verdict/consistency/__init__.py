"""The consistency check: one engine scores the same probes alone, and under each condition that serving creates."""
