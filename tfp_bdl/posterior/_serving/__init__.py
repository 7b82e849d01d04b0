"""A posterior as one Keras model."""
