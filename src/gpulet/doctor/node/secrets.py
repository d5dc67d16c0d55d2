"""Keeps the credentials in runtimes' config files out of whatever leaves the node."""

import json
import re
import tomllib

SECRET = re.compile(
    r"auth|passw|secret|token|credential|header|username|api.?key|access.?key|[_-]key\b"
    r"|(\b|_)env\b",
    re.IGNORECASE,
)
URL_CREDENTIALS = re.compile(r"(?<=://)\S*@|^[^\s/:]+:\S*@")
URL_QUERY = re.compile(r"(?<=\?)[\w.-]{1,40}=\S+")
REMOVED = "(removed)"


def parse_config(path: str, text: str) -> dict[str, object] | None:
    text = text.removeprefix("\ufeff")
    try:
        document = json.loads(text) if path.endswith(".json") else tomllib.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def without_secrets(value: object, is_secret: bool = False) -> object:
    """Keeps every key, and every switch: only text can be a credential."""
    if isinstance(value, dict):
        return {
            URL_CREDENTIALS.sub(f"{REMOVED}@", key): without_secrets(
                inner, is_secret or bool(SECRET.search(key))
            )
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(inner, is_secret) for inner in value]
    if isinstance(value, str) and value:
        is_secret = is_secret or bool(SECRET.search(value.partition("=")[0]) and "=" in value)
        without_login = URL_CREDENTIALS.sub(f"{REMOVED}@", value)
        return REMOVED if is_secret else URL_QUERY.sub(REMOVED, without_login)
    return value
