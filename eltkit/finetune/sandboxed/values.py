"""Plain data as JSON. Whatever JSON it is given, `decode` builds only the standard types below, never a subclass."""

from __future__ import annotations

import datetime
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple


class Kind(NamedTuple):
    type: type
    parts: Callable[[Any], Any]  # a value's parts, which are plain data in turn
    build: Callable[[Any], Any]  # the value again, from a list of them


def sequence(kind: type) -> Kind:
    return Kind(kind, iter, kind)


def mapping(kind: type) -> Kind:
    return Kind(kind, dict.items, lambda items: kind(dict(items)))


def fields(kind: type, names: str) -> Kind:
    return Kind(kind, attrgetter(*names.split()), lambda parts: kind(*parts))


def spelt(kind: type, spell: Callable[[Any], str], read: Callable[[str], Any]) -> Kind:
    return Kind(kind, lambda value: [spell(value)], lambda parts: read(*parts))


# A subclass stands before its base.
KINDS = [
    *map(sequence, (list, tuple, set, frozenset, deque, bytes, bytearray)),
    Kind(OrderedDict, OrderedDict.items, OrderedDict),
    mapping(Counter),
    mapping(dict),
    Kind(type({}.keys()), iter, lambda keys: dict.fromkeys(keys).keys()),
    Kind(type({}.items()), iter, lambda items: dict(items).items()),
    spelt(int, hex, lambda text: int(text, 16)),  # Python refuses to read a long number in decimal
    spelt(Decimal, str, Decimal),
    spelt(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    fields(datetime.date, "year month day"),
    fields(datetime.timedelta, "days seconds microseconds"),
    fields(complex, "real imag"),
    fields(Fraction, "numerator denominator"),
    fields(range, "start stop step"),
    fields(slice, "start stop step"),
]
BUILDERS = {kind.type.__name__: kind.build for kind in KINDS}
TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)}


def encode(value: Any, refer: Callable[[Any], list[Any]]) -> Any:
    """`refer` gives a tag and a number for what is no plain data."""
    if value is None or isinstance(value, str | float) or isinstance(value, int) and value.bit_length() < 64:
        return value
    for kind in KINDS:
        if isinstance(value, kind.type):
            return [kind.type.__name__, [encode(part, refer) for part in kind.parts(value)]]
    if isinstance(value, type) and value in TYPES.values():
        return ["type", value.__name__]
    return refer(value)


def decode(coded: Any, look_up: Callable[[str, int], Any]) -> Any:
    """`look_up` undoes `refer`."""
    if coded is None or isinstance(coded, str | float | int):
        return coded
    tag, content = coded
    if tag in BUILDERS:
        return BUILDERS[tag]([decode(part, look_up) for part in content])
    return TYPES[content] if tag == "type" else look_up(tag, content)
