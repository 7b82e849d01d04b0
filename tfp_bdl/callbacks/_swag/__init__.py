"""Stochastic weight averaging, Gaussian."""
