"""JAX's side. Each name does what its twin in `on_tensorflow` says."""
