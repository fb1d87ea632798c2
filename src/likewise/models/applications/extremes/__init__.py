"""Block maxima: the GEV distribution, and max-stable processes by pairwise likelihood."""
