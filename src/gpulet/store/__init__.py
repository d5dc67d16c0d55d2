"""What the agent keeps in its state folder."""

CLAIMS_FILE = "claims.json"
"""The agent looks for it before it imports anything of DRA."""
