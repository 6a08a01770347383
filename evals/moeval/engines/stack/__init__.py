"""The fused MoE stack as an engine, with the faults and hooks that are put into it from outside."""
