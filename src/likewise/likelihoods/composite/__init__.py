"""Composite likelihoods: sums of small log-likelihoods, and the variance of their scores."""
