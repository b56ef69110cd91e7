"""Find the items of a task that training text quotes, meaning the question with its answer.

Case, punctuation, labels such as `Question:` and the task's common instructions are ignored. Free
text may differ in a fifth of its words. An item that is made from a template must match exactly,
because the template's other items differ from it by just as little.

Hashes of a few n-grams of each question give candidate positions in the text, and the item's
`QuotePattern` then checks each candidate.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from mixlab.errors import InputError
from mixlab.evals.items import Item, Tasks
from mixlab.evals.leaks.ngrams import END, HashTable, Ints, NGrams, blocks_of, normalize

Words = tuple[bytes, ...]

# A bracket, an operator, and a character of three or more bytes are each a word.
WORD = re.compile(rb"(?:[a-z0-9]|[\xc2-\xdf][\x80-\xbf])+|[\xe0-\xf4][\x80-\xbf]+|[][(){}+/=<>^%]")
NOT_IN_WORDS = bytes(byte for byte in range(1, 128) if not WORD.match(bytes([byte])))
MAX_WORDS = 48
FREE_WORDS = 8  # This many consecutive words that few other items share count as free text.
MIN_SIMILARITY = 0.8

_PHRASE = 4
_LABEL = re.compile(rb"^\s*[a-z]{1,12}:|\s[a-z]{1,12}:\s*$")
_OPTION = re.compile(rb"\s*(?:\(?([a-z])[.)]|choice:)\s+(.+)")

LENGTHS = (32, 16, 8, 4, 2)
FREE_LENGTH, FREE_STRIDE = 16, 2
DRIFT = 32  # Edits may shift the n-grams of one question against each other by this many bytes.
MIN_LEFT = 0.1

_WORD_BYTES = 16  # This is a generous size for a word with its punctuation.
_IN_WORDS = np.ones(256, bool)
_IN_WORDS[list(NOT_IN_WORDS)] = False


class QuotePattern(NamedTuple):
    """The words that a text must contain to count as quoting one item."""

    question: Words
    own: tuple[bool, ...] | None
    """For free text, whether each word is the item's own and not a template's. Otherwise None."""
    answers: tuple[Words, ...]
    """Any one of these suffices. If there are none, the question is the whole item."""
    before: int
    after: int
    """The most words between the question and an answer, before it and after it."""
    stock: frozenset[bytes]
    """The words of the task's template. A match right after one is part of a longer question."""

    def span_in(self, words: Sequence[bytes]) -> tuple[int, int] | None:
        """Return the range of words that matches the question, or None."""
        if self.own is None:
            return _exact(self.question, words)
        matched, span = _align(self.question, words)
        own = [found for found, is_own in zip(matched, self.own, strict=True) if is_own]
        # The end must match too, or a passage alone would match every question about it.
        ends_alike = sum(matched[-FREE_WORDS:]) > FREE_WORDS / 2
        return span if ends_alike and sum(own) >= MIN_SIMILARITY * len(own) else None

    def is_answered(self, before: Sequence[bytes], after: Sequence[bytes]) -> bool:
        """Return whether an answer occurs close enough before or after the question."""
        return not self.answers or any(
            _has(answer, after[: self.after + len(answer)])
            or (self.before and _has(answer, before[-self.before - len(answer) :]))
            for answer in self.answers
        )


def _exact(wanted: Words, words: Sequence[bytes]) -> tuple[int, int] | None:
    text = b" %b " % b" ".join(words)
    if (at := text.find(b" %b " % b" ".join(wanted))) < 0:
        return None
    return (start := text.count(b" ", 0, at)), start + len(wanted)


def _align(wanted: Words, words: Sequence[bytes]) -> tuple[list[bool], tuple[int, int]]:
    """Return which wanted words match, and the range of `words` that the matches cover."""
    matched = [False] * len(wanted)
    blocks = SequenceMatcher(None, wanted, words, autojunk=False).get_matching_blocks()[:-1]
    for start, _, size in blocks:
        matched[start : start + size] = [True] * size
    blocks = [block for block in blocks if block.size > 1]  # One word may match by chance.
    return matched, (blocks[0].b, blocks[-1].b + blocks[-1].size) if blocks else (0, 0)


def _has(answer: Words, words: Sequence[bytes]) -> bool:
    if len(answer) < FREE_WORDS:
        return _exact(answer, words) is not None
    return sum(_align(answer, words)[0]) >= MIN_SIMILARITY * len(answer)


def _words(text: bytes) -> Words:
    return tuple(WORD.findall(text))


class _Parts(NamedTuple):
    lines: list[Words]
    answers: list[Words]
    choices: int
    """The total number of words in the item's choices."""


def _parts(item: Item) -> _Parts:
    choices = [_words(normalize(answer)) for answer in item.answers]
    answers, lines = [choices[item.gold_index]] if item.credit else choices.copy(), []
    for line in normalize(item.prompt).splitlines():
        if option := _OPTION.fullmatch(line):
            choices.append(text := _words(option[2]))
            answers += [text] * ((option[1],) in answers)
        elif words := _words(_LABEL.sub(b" ", line)):
            lines.append(words)
    listed = sum(map(len, choices)) if len(choices) > 1 else 0
    return _Parts(lines, [answer[:MAX_WORDS] for answer in answers if answer], listed)


def _questions(parts: Sequence[_Parts]) -> list[Words]:
    """Return each item's last line if that is distinctive, and otherwise its whole prompt."""
    counts = Counter(line for each in parts for line in set(each.lines))
    most = max(2, len(parts) / 2)
    kept = [[line for line in each.lines if counts[line] <= most] or each.lines for each in parts]
    questions = [
        lines[-1]
        if lines and counts[lines[-1]] == 1 and len(lines[-1]) >= 5
        else _join_lines(lines)
        for lines in kept
    ]
    start, end = _shared_prefix(questions), _shared_prefix([each[::-1] for each in questions])
    return [
        (each[start : len(each) - end] if len(each) - start - end >= 5 else each)[-MAX_WORDS:]
        for each in questions
    ]


def _shared_prefix(questions: Sequence[Words]) -> int:
    """Return the length of the prefix that all questions share, given at least three."""
    same = (len(set(words)) == 1 for words in zip(*questions, strict=False))
    return sum(takewhile(bool, same)) if len(questions) > 2 else 0


def _join_lines(lines: Sequence[Words]) -> Words:
    return tuple(word for line in lines[-MAX_WORDS:] for word in line)


def _is_common(words: Words) -> bool:
    """Return whether any text could contain these words by chance, such as a few brackets."""
    few = len(words) < 4 or not any(word.isalnum() for word in words)
    return few and sum(map(len, words)) < 12


def quote_patterns(items: Sequence[Item]) -> Iterator[QuotePattern | None]:
    """Yield a pattern for each item of one subtask, or None for an item too short to detect."""
    parts = [_parts(item) for item in items]
    pairs = [
        (question, each.answers) if question else ((*each.answers, ())[0], [])
        for question, each in zip(_questions(parts), parts, strict=True)
    ]
    phrases = [[q[n : n + _PHRASE] for n in range(len(q) - _PHRASE + 1)] for q, _ in pairs]
    counts = Counter(phrase for own in phrases for phrase in set(own))
    least = min(10, max(3, len(items) // 50))

    shares = Counter(word for question, _ in pairs for word in set(question))
    stock = frozenset(word for word, count in shares.items() if count >= max(5, len(items) / 4))
    stock -= {word for _, answers in pairs for answer in answers for word in answer[-1:]}

    for (question, answers), own_phrases, each in zip(pairs, phrases, parts, strict=True):
        own = [True] * len(question)
        for start, phrase in enumerate(own_phrases):
            if counts[phrase] >= least:
                own[start : start + _PHRASE] = [False] * _PHRASE
        free = any(is_own and len([*run]) >= FREE_WORDS for is_own, run in groupby(own))
        prompt = _join_lines(each.lines)
        others = (
            stock - set(prompt[: span[0]][-1:]) if (span := _exact(question, prompt)) else stock
        )
        if not each.answers or _is_common((*question, *min(answers, key=len, default=()))):
            yield None
        elif answers and sum(map(len, question)) < 6 and len(question) < 3:
            yield QuotePattern((*question, *answers[0]), None, (), 0, 0, frozenset())
        elif len(question) < 3:
            yield QuotePattern(question, None, tuple(answers), 0, 1 + each.choices, others)
        else:
            # A worked solution may lie between a long question and its answer.
            after = 5 + each.choices + 4 * len(question) * (len(question) >= FREE_WORDS)
            own_words = tuple(own) if free else None
            yield QuotePattern(question, own_words, tuple(answers), 3 + each.choices, after, others)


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
