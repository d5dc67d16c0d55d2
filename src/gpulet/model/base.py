import msgspec


class Value(msgspec.Struct, frozen=True, rename="camel"):
    """Immutable, compared by content, and camelCase in JSON as Kubernetes is."""
