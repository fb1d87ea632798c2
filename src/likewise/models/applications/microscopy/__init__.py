"""Fluorescent spots in microscope images (Hughes, Fricks and Hancock 2010)."""
