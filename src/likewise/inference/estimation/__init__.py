"""Maxima, free or under a restriction, and the estimates and errors that they give."""
