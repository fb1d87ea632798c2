"""Design weights, partitions and pairs, which wrap another likelihood."""
