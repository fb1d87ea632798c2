"""Tables, formulas, survey structure and saved files."""
