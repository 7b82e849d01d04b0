"""The Laplace approximation around trained weights."""
