"""Curves that are a class mean, warped in time, plus a Gaussian process and noise."""
