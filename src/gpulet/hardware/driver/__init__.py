"""Finds the driver's files, wherever a platform keeps them."""
