"""Positive definite matrices, factored in ways that use their structure."""
