"""Gaussian random fields in space and time, with Gaussian and other responses."""
