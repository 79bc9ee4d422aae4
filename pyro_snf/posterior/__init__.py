"""From a trained guide to corrected draws, a verdict and ArviZ."""
