"""The DRA driver: one more edge over the agent's inventory, health and container edits."""
