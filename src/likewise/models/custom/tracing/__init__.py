"""Tracing of a user's function and its data into a pure, compiled log density."""
