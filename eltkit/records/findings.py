"""What an audit finds, and the checks that every project's records share."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from eltkit.errors import require, user_error_class

OK, FAIL, SKIP = "ok", "FAIL", "skip"
NUMBER = r"(\d+(?:,\d{3})*(?:\.\d+)?)"
MOST_TEXT_BYTES = 100_000_000  # of a log, script or JSON file; the largest in the challenge's repository has 200 kB


class Finding(NamedTuple):
    status: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:6}{self.name}: {self.detail}"


def judge(name: str, problems: Iterable[str], otherwise: str) -> Finding:
    found = "; ".join(problems)
    return Finding(FAIL if found else OK, name, found or otherwise)


def guarded(name: str, check: Callable[..., Iterable[Finding]], *arguments: Any) -> Iterator[Finding]:
    """A record may hold anything, so one that a check cannot read fails that check and no other."""
    try:
        yield from check(*arguments)
    except OSError as error:
        yield Finding(FAIL, name, f"{error.filename}: {error.strerror}")
    except user_error_class() as error:
        yield Finding(FAIL, name, str(error))
    except KeyError as error:
        yield Finding(FAIL, name, f"{error} is missing or unknown")
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        yield Finding(FAIL, name, f"a value has the wrong form ({error})")


def require_readable(path: Path) -> None:
    size = path.stat().st_size
    require(path.is_file(), f"{path} is no plain file")
    require(size <= MOST_TEXT_BYTES, f"{path} has {size:,} bytes, and the limit for such a file is {MOST_TEXT_BYTES:,}")


def read_bytes(path: Path) -> bytes:
    require_readable(path)
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Also as Windows saves it: with a byte-order mark, in UTF-16, or with CRLF."""
    data = read_bytes(path)
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n")


def logged(pattern: str, log: str) -> list[Decimal]:
    """Every number at the pattern's #, with the digits that were printed. After a resume, the last one counts."""
    return [Decimal(text.replace(",", "")) for text in re.findall(pattern.replace("#", NUMBER), log, re.MULTILINE)]


def last_digit(printed: Decimal) -> Decimal:
    return Decimal(10) ** int(printed.as_tuple().exponent)


def rounds_to(value: float, printed: Decimal) -> bool:
    return abs(value - float(printed)) <= 0.5000001 * float(last_digit(printed))


def within(name: str, values: Mapping[str, Any], limit: float, unit: str) -> Finding:
    """Values, each under a label such as "seed 42", against one limit."""

    def show(number: float) -> str:
        return f"{number:,.0f} {unit}" if unit == "bytes" else f"{number:,.2f} {unit}"

    if not values:
        return Finding(SKIP, name, "not logged")
    over = (f"{label} has {show(value)}, over {show(limit)}" for label, value in values.items() if not value <= limit)
    bound = f"within {show(limit)}" if limit < math.inf else "and this track has no limit"
    return judge(name, over, f"at most {show(max(values.values()))}, {bound}")
