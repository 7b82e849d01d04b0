"""Noise, and the layout of many tensors in one vector."""
