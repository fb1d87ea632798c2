"""The working coordinates of a NumPyro model, and the pilot fit that sets them."""
