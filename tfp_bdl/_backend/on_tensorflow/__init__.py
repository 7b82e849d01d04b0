"""The twins for TensorFlow. `mcmc` and `sde` import them directly, under either backend."""
