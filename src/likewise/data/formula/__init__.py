"""Formulas: parsed into plain records, and turned into matrices without running code."""
