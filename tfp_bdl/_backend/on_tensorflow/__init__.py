"""The twins for TensorFlow. `mcmc` imports them directly, under either backend."""
