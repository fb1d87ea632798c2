"""The front door: turn what the user gave into a model, and pick the method."""
