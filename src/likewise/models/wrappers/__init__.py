"""Models that refit another one under a design, by partition or by empirical likelihood."""
