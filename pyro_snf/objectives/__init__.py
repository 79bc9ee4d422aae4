"""Losses, written once against the layer contract."""
