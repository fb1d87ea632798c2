"""Inference that stays accurate in small samples."""
