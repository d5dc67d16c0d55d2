"""A runtime's config file as plain data, to be compared or written anew."""

import json
import tomllib


def parse_config(path: str, text: str) -> dict[str, object] | None:
    text = text.removeprefix("\ufeff")
    try:
        document = json.loads(text) if path.endswith(".json") else tomllib.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
