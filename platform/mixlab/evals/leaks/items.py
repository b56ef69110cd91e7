"""Find the items of a task that training text quotes.

Hashes of a few n-grams of each question give candidate positions in the text, and the item's
`QuotePattern` then checks each candidate.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from mixlab.errors import InputError
from mixlab.evals.items import Tasks
from mixlab.evals.leaks.ngrams import END, HashTable, Ints, NGrams, blocks_of
from mixlab.evals.leaks.quotes import NOT_IN_WORDS, WORD, QuotePattern, quote_patterns

LENGTHS = (32, 16, 8, 4, 2)
FREE_LENGTH, FREE_STRIDE = 16, 2
DRIFT = 32  # Edits may shift the n-grams of one question against each other by this many bytes.
MIN_LEFT = 0.1

_WORD_BYTES = 16  # This is a generous size for a word with its punctuation.
_IN_WORDS = np.ones(256, bool)
_IN_WORDS[list(NOT_IN_WORDS)] = False


class ItemIndex:
    """An index of a task's questions. Items are numbered consecutively across the subtasks."""

    def __init__(self, tasks: Tasks) -> None:
        patterns = (pattern for task in tasks.values() for pattern in quote_patterns(task.items))
        self._patterns = {number: pattern for number, pattern in enumerate(patterns) if pattern}
        self._texts = {number: b"".join(p.question) for number, p in self._patterns.items()}
        self._needed = np.ones(max(self._patterns, default=0) + 1, np.int64)
        ngrams: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
        for number, text in self._texts.items():
            free = self._patterns[number].own is not None and len(text) >= FREE_LENGTH
            if length := FREE_LENGTH if free else next((n for n in LENGTHS if n <= len(text)), 0):
                ngrams[length].append((number, NGrams(text).hashes(length)[::FREE_STRIDE].tolist()))
        self._tables = {length: self._table(own) for length, own in ngrams.items()}

    def _table(self, ngrams: list[tuple[int, list[int]]]) -> tuple[HashTable, Ints, Ints]:
        """Return a table of the hashes to look for, and each one's item and offset in it."""
        counts, anchors = Counter(ngram for _, own in ngrams for ngram in set(own)), []
        for number, own in ngrams:
            places = sorted(range(len(own)), key=lambda place: counts[own[place]])
            fewest = max(10, counts[own[places[0]]])
            if self._patterns[number].own is None:
                places = places[:1]
            places = [place for place in places if counts[own[place]] <= fewest]
            self._needed[number] = max(1, len(places) // 8)
            anchors += [(own[place], number, place * FREE_STRIDE) for place in places]
        hashes, numbers, offsets = zip(*anchors, strict=True)
        return HashTable(np.array(hashes, np.uint64)), np.array(numbers), np.array(offsets)

    def search(self, texts: Iterable[str]) -> set[int]:
        """Return the numbers of the items that these texts quote."""
        found: set[int] = set()
        for block in blocks_of(texts) if self._tables else ():
            text, places = block.translate(None, NOT_IN_WORDS), None
            for number, start in self._candidates(NGrams(text)):
                pattern, size = self._patterns[number], len(self._texts[number])
                if number in found or not _may_match(pattern, self._texts[number], text, start):
                    continue
                if places is None:
                    places = np.flatnonzero(_IN_WORDS[np.frombuffer(block, np.uint8)])
                slack = 0 if pattern.own is None else 8 + size // 4
                ends = np.clip(
                    [start - slack, start + size + slack - 1, start + size // 2], 0, None
                )
                if _is_quoted(pattern, block, *places.take(ends, mode="clip").tolist()):
                    found.add(number)
        return found

    def _candidates(self, grams: NGrams) -> Iterator[tuple[int, int]]:
        """Yield (item, position) wherever enough n-grams agree that its question starts there."""
        for length, (table, numbers, offsets) in self._tables.items():
            places, entries = table.find(grams.hashes(length))
            keys = np.sort((numbers[entries] << 32) + (1 << 16) + places - offsets[entries])
            near = np.searchsorted(keys, keys + DRIFT, side="right") - np.arange(len(keys))
            for key in np.unique(keys[near >= self._needed[keys >> 32]]).tolist():
                yield key >> 32, key % 2**32 - (1 << 16)


def _may_match(pattern: QuotePattern, question: bytes, text: bytes, start: int) -> bool:
    """Rule out most candidates cheaply, on text without spaces. An exact quotation passes."""
    if pattern.own is not None:
        return True
    low, high = max(0, start - _reach(pattern)), start + len(question) + _reach(pattern)
    return text.startswith(question, max(0, start)) and (
        len(pattern.question) >= 3
        or not pattern.answers
        or any(text.find(answer[0], low, high) >= 0 for answer in pattern.answers)
    )


def _reach(pattern: QuotePattern) -> int:
    """Return how many bytes from the question an answer may end."""
    return _WORD_BYTES * (pattern.after + max(map(len, pattern.answers), default=0))


def _is_quoted(pattern: QuotePattern, block: bytes, first: int, last: int, middle: int) -> bool:
    """Check a candidate between bytes `first` and `last`, within the document at `middle`."""
    low = max(first - _reach(pattern), block.rfind(END, 0, middle) + 1)
    high = min(last + _reach(pattern), block.find(END, middle))
    matches = [*WORD.finditer(block, low, high)]
    words, ends = [match[0] for match in matches], [match.end() - 1 for match in matches]
    start = bisect_left(ends, first)
    if (span := pattern.span_in(words[start : bisect_left(ends, last) + 1])) is None:
        return False
    start, end = start + span[0], start + span[1]
    gap = block[matches[start - 1].end() : matches[start].start()] if start else None
    if pattern.own is None and gap in (b"", b" ") and words[start - 1] in pattern.stock:
        return False
    return pattern.is_answered(words[:start], words[end:])


def without_items(tasks: Tasks, numbers: Collection[int]) -> Tasks:
    """Return the tasks without these items, or raise InputError if too few would remain."""
    left, count, skipped = {}, 0, set(numbers)
    for name, task in tasks.items():
        items = [item for n, item in enumerate(task.items, count) if n not in skipped]
        left[name], count = task.model_copy(update={"items": tuple(items)}), count + len(task.items)
    empty = next((name for name, task in left.items() if name and not task.items), None)
    if empty or count - len(skipped) < MIN_LEFT * count:
        raise InputError(
            f"{len(skipped):,} of its {count:,} items are in the training text"
            + (f", among them all of '{empty}'" if empty else "")
            + ". Take them out of the training split, or out of the source with its cleaner "
            "`decontaminate`. To measure memorisation, give the evaluation `leaks: score`."
        )
    return left
