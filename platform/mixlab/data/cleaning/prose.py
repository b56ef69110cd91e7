"""Quality filters for prose: those of Gopher (arXiv 2112.11446) that suit any language."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import Field

from mixlab.data.cleaning.cleaner import Cleaner, Judge, Verdict
from mixlab.data.reading.records import Document
from mixlab.settings import Real, Whole

MIN_CHARACTERS = 200  # Ratios mean little in a text with fewer characters than this.
_NO_LETTER = re.compile("(?<!\\S)[\x21-\x40\x5b-\x60\x7b-\x7e\xa1-\xbf\u2010-\u2bff]++(?!\\S)")
_GARBLED = re.compile("[\x00-\x08\x0e-\x1f\ufffd]")


def is_garbled(text: str) -> bool:
    return len(_GARBLED.findall(text)) > len(text) / 100


class ProseQuality(Cleaner):
    """Drops prose that is `blank`, `garbled`, `too_short`, `symbols` or `repetitive`."""

    kind: Literal["prose"] = "prose"
    min_words: Whole = 0
    """The fewest words in a document. Gopher uses 50. Languages without spaces have few words."""
    max_symbols: Real = Field(default=0.7, ge=0, le=1)
    """The largest share of words that are all digits and punctuation."""
    max_repeated: Real = Field(default=0.5, ge=0, le=1)
    """The largest share of the text in repeats of a line, or of the words in one word."""

    def judge(self, folder: Path) -> Judge:
        return self._verdict

    def _verdict(self, document: Document, language: str | None) -> Verdict:
        if language:
            return None
        text, words = document.text, document.text.split()
        if not words:
            return "blank", ""
        if is_garbled(text):
            return "garbled", "over 1% is control or replacement characters"
        if len(words) < self.min_words:
            return "too_short", f"{len(words)} words"
        if len(text) < MIN_CHARACTERS:
            return None
        if (share := len(_NO_LETTER.findall(text)) / len(words)) > self.max_symbols:
            return "symbols", f"{share:.0%} of its words have no letter"
        lines = Counter(map(str.strip, text.split("\n")))
        share = sum(len(line) * (count - 1) for line, count in lines.items()) / len(text)
        if share > self.max_repeated:
            return "repetitive", f"{share:.0%} is repeated lines"
        share = max(Counter(words).values()) / len(words)
        if len(words) >= 20 and share > self.max_repeated:
            return "repetitive", f"{share:.0%} is one word"
        return None
