"""The marginal likelihood by Monte Carlo."""
