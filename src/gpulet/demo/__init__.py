"""A guided tour on a simulated node."""
