"""Recombination rates from phased haplotypes, by the two-locus composite likelihood."""
