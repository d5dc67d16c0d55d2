"""The node agent: wiring and supervision."""
