"""The importance-weighted bound on any model and guide."""
