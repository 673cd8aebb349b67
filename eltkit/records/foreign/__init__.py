"""Another project's record, as far as the challenge's usual JSON and log lines go.

Numbers are read as Decimal, because such a record's figures agree only to the digits that its author wrote.
"""

from eltkit.records.foreign.checks import audit
from eltkit.records.foreign.claims import claims_file

__all__ = ["audit", "claims_file"]
