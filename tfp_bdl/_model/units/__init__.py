"""Data in its own units, for priors and initial weights that assume unit scale."""
