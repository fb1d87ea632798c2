"""Text, HTML and plot output, rendered from data frames and arrays."""
