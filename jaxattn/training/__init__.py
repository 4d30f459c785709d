"""The compiled step, the optimisers, and sweeps over members and devices."""
