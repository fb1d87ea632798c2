"""The likelihood of independent rows."""
