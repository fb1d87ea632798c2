"""Figures of data frames and arrays. Importing any submodule loads Matplotlib."""
