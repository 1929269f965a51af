"""A seeded differential fuzzer: kernels against the float64 reference. `scripts/fuzz --help` says how to run it."""
