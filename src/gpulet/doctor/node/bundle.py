"""The node's part of a bug report."""

import json
import os

from gpulet.doctor.node.configs import parse_config
from gpulet.doctor.node.evidence import Evidence
from gpulet.doctor.secrets import without_secrets
from gpulet.model.base import indented_json


def files_of(evidence: Evidence) -> dict[str, bytes]:
    files = {}
    for path, text in evidence.runtime.texts.items():
        # Parsed and written anew, since a comment or a broken line can hold a password too.
        document = parse_config(path, text)
        content = "left out: it cannot be parsed" if document is None else without_secrets(document)
        name = os.path.normpath(path).lstrip("/").removesuffix(".json")
        files[f"configs/{name}.json"] = json.dumps(content, indent=2, default=str).encode() + b"\n"
    if evidence.driver.has_hardware:
        facts = vars(evidence.driver) | {"observation": evidence.observation}
        del facts["log"]
        files["kernel.log"] = "".join(f"{line}\n" for line in evidence.driver.log).encode()
        files["driver.json"] = indented_json(facts)
    return files
