"""Formula models with grouping terms."""
