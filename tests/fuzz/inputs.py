"""Inputs that are nearly right, since those get furthest into a parser."""

import contextlib
import copy
import datetime
import json
import os
import signal

import msgspec.inspect as types
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
CPU_SECONDS = 3
# Signs that mean something to one format or another, and numbers that `int` refuses.
TOKENS = [
    *"\0\t\n\r \"'\\,;:=#*?[]{}()&!|<>%@`-./~$",
    *(
        "\ufeff",
        "\u2028",
        "\x85",
        "\xa0",
        "\x1b[2J",
        "²",
        "٣",
        "İ",
        "😀",
        "..",
        "::",
        "all",
        "---\n",
    ),
    *("null", "true", "-1", "0", "1e999", ".nan", "0x", "9" * 20, "9" * 5000, "2024-13-45"),
    *("!!binary ", "!!set ", "!!int ", "!!float ", "!!timestamp ", "&a ", "*a", "<<: ", "? "),
    *("\\ud800", "\\u0000", "\\U99999999", "[" * 2000, '"x":' + "[" * 2000),
]
TOO_DEEP = b'{"unknown":' + b"[" * 100_000
TEXT = st.lists(st.sampled_from(TOKENS) | st.text(max_size=4), max_size=4).map("".join)
NUMBERS = st.integers(-1, 9) | st.sampled_from([255, 50_000, 2**31, 2**63, 10**30, -(10**30)])
ANYTHING = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
ONLY_IN_YAML = [
    *(datetime.date(2024, 1, 2), b"\xff", {"a"}, float("nan"), float("inf")),
    *({1: "a"}, {None: "a"}, {True: "a", "b": "c"}, {datetime.date(2024, 1, 2): "a"}),
]


def fuzz(**strategies):
    """The same few examples each time, or with FUZZ_EXAMPLES that many fresh ones."""
    options = settings(
        max_examples=int(EXAMPLES or 40),
        derandomize=not EXAMPLES,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: options(given(**strategies)(test))


@contextlib.contextmanager
def only(*documented):
    """Nothing but these errors may come out, and soon. A busy machine adds no CPU time."""

    def too_slow(*_):
        raise AssertionError(f"still parsing after {CPU_SECONDS} s of CPU time")

    signal.signal(signal.SIGVTALRM, too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    except documented:
        pass
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@st.composite
def damaged(draw, samples):
    """Bytes, with a few stretches replaced, cut or repeated."""
    content = draw(samples)
    content = content.encode() if isinstance(content, str) else content
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.sampled_from(range(len(content) + 1)))
        end = start + draw(st.sampled_from([0, 1, 1, 4, 30]))
        repeats = st.sampled_from([2, 300, 20_000]).map(content[start:end].__mul__)
        insert = draw(st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=2) | repeats)
        content = content[:start] + insert + content[end:]
    return content


def damaged_text(*samples):
    return damaged(st.sampled_from(samples)).map(lambda content: content.decode(errors="replace"))


@st.composite
def altered(draw, *samples):
    """A document, with a few values replaced, damaged or taken out."""
    document = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        if places := list(_places(document)):
            parent, key = places[draw(st.sampled_from(range(len(places))))]
            like_it = {str: damaged_text(parent[key]), int: NUMBERS}.get(type(parent[key]))
            how = draw(st.sampled_from(["alike", "alike", "other", "gone"]))
            if how == "gone":
                del parent[key]
            else:
                parent[key] = draw(like_it if how == "alike" and like_it is not None else ANYTHING)
    return document


def shaped(kind):
    """Documents with the keys and types that `kind` expects, and any values."""
    return _shaped(types.type_info(kind))


def as_json(documents):
    """Whole as often as damaged."""
    texts = documents.map(lambda document: json.dumps(document, ensure_ascii=False).encode())
    return texts | damaged(texts)


@st.composite
def as_yaml(draw, documents):
    """Half of them with a value that JSON could not hold."""
    document = draw(documents)
    if (places := list(_places(document))) and draw(st.booleans()):
        parent, key = places[draw(st.sampled_from(range(len(places))))]
        parent[key] = draw(st.sampled_from(ONLY_IN_YAML))
    return yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False).encode()


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _shaped(kind, outer=()):
    def inner(part):
        return st.none() if id(part) in outer else _shaped(part, (*outer, id(kind)))

    match kind:
        case types.Metadata():
            return inner(kind.type)
        case types.UnionType():
            return st.one_of(*map(inner, kind.types))
        case types.StructType():
            fields = [(f.encode_name, inner(f.type), f.required) for f in kind.fields]
            return st.fixed_dictionaries(
                {name: values for name, values, is_required in fields if is_required},
                optional={name: values for name, values, is_required in fields if not is_required},
            )
        case types.CollectionType():
            return st.lists(inner(kind.item_type), max_size=2)
        case types.TupleType():
            return st.tuples(*map(inner, kind.item_types))
        case types.DictType():
            return st.dictionaries(inner(kind.key_type), inner(kind.value_type), max_size=2)
        case types.LiteralType():
            return st.sampled_from(kind.values)
        case types.EnumType():
            return st.sampled_from([member.value for member in kind.cls])
    return {
        types.StrType: TEXT,
        types.IntType: NUMBERS,
        types.FloatType: NUMBERS,
        types.BoolType: st.booleans(),
        types.NoneType: st.none(),
    }.get(type(kind), ANYTHING)
