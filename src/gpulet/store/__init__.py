"""What the agent keeps in its state folder."""

import os
import zlib
from pathlib import Path

CLAIMS_FILE = "claims.json"


def claims_copy(state_dir: Path, cdi_spec_dir: str) -> Path:
    """The second copy of the DRA checkpoint, which outlasts the loss of the state folder.

    Like the MIG devices that it tells of, it need only last until the next boot. Runtimes ignore
    it, since its name does not end in .json or .yaml.
    """
    return Path(cdi_spec_dir, f".gpulet-claims-{zlib.crc32(bytes(state_dir)):08x}")


def has_claims(state_dir: Path, cdi_spec_dir: str) -> bool:
    """The agent asks this before it imports anything of DRA."""
    paths = state_dir / CLAIMS_FILE, claims_copy(state_dir, cdi_spec_dir)
    return any(map(os.path.lexists, paths))
