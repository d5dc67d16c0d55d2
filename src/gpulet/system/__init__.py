"""Operating system plumbing that the edges share."""
