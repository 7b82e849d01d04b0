"""The twins for JAX. Each name does what its twin in `on_tensorflow` documents."""
