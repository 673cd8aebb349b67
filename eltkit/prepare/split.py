"""Dividing the documents so that the validation text is not in the training text."""

from __future__ import annotations

from typing import NamedTuple

from eltkit.errors import require
from eltkit.prepare.duplicates import PassageIndex
from eltkit.prepare.spool import Spool

MOST_SEEN_SHARE = 0.5  # of a validation document's passages, in all training documents together
COPY_SHARE = 0.8  # documents that share this much are copies, however many there are
TOLERANCE = 3  # whole documents may give this many times more validation text than is wanted, or less
SMALL_FAMILY = 16  # documents. A larger one would make the validation split about one thing
LARGEST_FAMILY = 1000
TEMPLATE_ADVICE = "if they are meant to be alike, as text from a template is, give --allow-overlap"


class Room(NamedTuple):
    """What a family may take up."""

    documents: int
    bytes: float


def family_of(first: int, spool: Spool, index: PassageIndex | None, room: Room) -> tuple[set[int], bool]:
    """A document, its relatives and theirs, and whether they can be held out. The search ends once they cannot."""
    family = {first}
    waiting = [first]
    overlaps = []
    size = 0
    while waiting:
        document = waiting.pop()
        size += spool.size(document)
        if size > room.bytes or len(family) > room.documents or spool.split_of(document):
            return family, False
        if index:
            overlaps.append(index.overlap(document))
            found = set(index.relatives(overlaps[-1])) - family
            family |= found
            waiting += found
    seen_shares = (overlap.share_in(lambda holder: holder not in family) for overlap in overlaps)
    return family, all(share < MOST_SEEN_SHARE for share in seen_shares)


def take_families(spool: Spool, index: PassageIndex | None, order: str, enough: float, room: Room) -> int:
    """Hold out families until the split has `enough` bytes, but never past the room. Gives its bytes."""
    held = spool.bytes_in("val")
    for document in spool.ids("train", order):
        if held >= enough:
            break
        family, is_free = family_of(document, spool, index, Room(room.documents, room.bytes - held))
        spool.settle(family, "val" if is_free else "train")
        if is_free:
            held += sum(map(spool.size, family))
    spool.unsettle("train")
    return held


def hold_out(spool: Spool, index: PassageIndex | None, wanted_bytes: float) -> None:
    """Hold out whole families: at random among the small ones, and larger ones only if those are too few."""
    half = spool.text_bytes / 2
    least = wanted_bytes / TOLERANCE
    take_families(spool, index, "hash", wanted_bytes, Room(SMALL_FAMILY, min(TOLERANCE * wanted_bytes, half)))
    held = take_families(spool, index, "size, hash", least, Room(LARGEST_FAMILY, half))
    require(
        held >= least,
        f"only {held:,} of {spool.text_bytes:,} bytes can be held out, as the distinct documents ({spool.documents:,}) "
        f"are too few or too alike: add text, or divide it with --piece-chars or --separator; {TEMPLATE_ADVICE}",
    )


def overlapping(document: int, spool: Spool, index: PassageIndex) -> set[int]:
    """The documents that must leave training, so that a validation document is new to the model."""
    overlap = index.overlap(document)
    found = set(index.relatives(overlap))
    if overlap.boilerplate >= MOST_SEEN_SHARE * len(overlap.passages):
        return found.union(index.containing(overlap, COPY_SHARE))
    if overlap.share_in(lambda holder: holder not in found and not spool.split_of(holder)) >= MOST_SEEN_SHARE:
        return found.union(*overlap.holders)  # it is pieced together from many
    return found


def drop_overlap(spool: Spool, index: PassageIndex) -> None:
    """Drop from training what overlaps the user's validation documents, unless that is most of it."""
    room = spool.bytes_in("train") / 2
    for document in spool.ids("val"):
        dropped = [other for other in overlapping(document, spool, index) if not spool.split_of(other)]
        spool.settle(dropped, "dropped")
        room -= sum(map(spool.size, dropped))
        require(room >= 0, f"most training documents overlap the validation text: name other text; {TEMPLATE_ADVICE}")
