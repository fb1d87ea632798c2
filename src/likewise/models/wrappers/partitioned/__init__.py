"""Formula models whose likelihood is summed over the partitions of a table."""
