"""Split conformal prediction."""
