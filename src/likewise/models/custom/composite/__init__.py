"""Composite likelihoods that users write, and their efficiency."""
