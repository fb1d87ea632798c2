"""Estimation, tests and intervals, written once against a likelihood."""
