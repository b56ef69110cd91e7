"""Which documents are held out.

One is held out when the hash of its text, or of its repository's name, falls in the lowest 2%.
Membership therefore ignores order and the other documents.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixlab.data.reading.records import Document
from mixlab.errors import InputError

HELD_OUT = 0.02

Extent = tuple[float, float]
"""The lowest and the highest of some draws."""


def draw(data: bytes) -> float:
    """A number in [0, 1) that depends on the bytes alone."""
    return int.from_bytes(hashlib.sha256(data).digest()[:6]) / 2**48


class Rule(NamedTuple):
    threshold: float | None = HELD_OUT
    """None when there is only one text, which then gives up its end."""
    by_repository: bool = True


NOTHING = Rule(-1.0)


class Splitter:
    """Applies a rule, and notes what it would take to find a better one."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.texts = self.groups = (1.0, 0.0)

    def sides(self, document: Document) -> Iterator[tuple[bool, Document]]:
        """Says whether it is held out. A lone text comes in two parts."""
        own = draw(document.text.encode())
        group = draw(document.repository.encode()) if document.repository else own
        self.texts = joined([self.texts, (own, own)])
        self.groups = joined([self.groups, (group, group)])
        if self.rule.threshold is not None:
            yield (group if self.rule.by_repository else own) <= self.rule.threshold, document
            return
        if not (cut := int(len(document.text) * (1 - HELD_OUT))):
            raise InputError("one character is too little to train on and score. Add text.")
        yield False, document._replace(text=document.text[:cut], tokens=None)
        yield True, document._replace(text=document.text[cut:], tokens=None)


def joined(extents: Sequence[Extent]) -> Extent:
    lows, highs = zip(*extents, strict=True)
    return min(lows), max(highs)


def rule_for(texts: Extent, groups: Extent) -> Rule:
    """The usual rule, unless that would leave one side empty."""
    if texts[0] == texts[1]:
        return Rule(None)
    by_repository = groups[0] < groups[1]
    lowest, highest = groups if by_repository else texts
    return Rule(HELD_OUT if lowest <= HELD_OUT < highest else lowest, by_repository)
