"""Correlation functions and the coordinates on which they act."""
