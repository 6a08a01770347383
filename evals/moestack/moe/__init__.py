"""The routed experts: their weights, the backends that compute them, and the layer that calls one."""
