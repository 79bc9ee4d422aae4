"""Running Pyro code as graphs of tensor operations."""
