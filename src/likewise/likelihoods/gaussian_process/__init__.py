"""Covariances of fields, and the likelihoods of a Gaussian response with a field."""
