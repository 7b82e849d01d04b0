"""TensorFlow's side. `mcmc` and `sde` import from it directly, under either backend."""
