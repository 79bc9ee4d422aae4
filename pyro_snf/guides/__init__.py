"""A Pyro model as a density on one flat vector, and the guide that is built on it."""
