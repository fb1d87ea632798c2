"""Rows with regression margins and correlated normal scores, as in clusters and families."""
