"""Times fusedlayers beside its peers. Run `python -m benchmarks`."""
