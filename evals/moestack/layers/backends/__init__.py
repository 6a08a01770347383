"""Ways to compute the routed experts. Each takes hidden states, expert ids, top-k weights and the experts' weights."""
