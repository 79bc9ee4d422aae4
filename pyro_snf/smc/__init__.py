"""Sequential Monte Carlo on a flat density: it finds a posterior's scales, and corrects draws."""
