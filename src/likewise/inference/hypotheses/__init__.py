"""Tests, and the intervals and profiles that invert them."""
