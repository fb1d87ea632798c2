"""Models that are stated by a formula."""
