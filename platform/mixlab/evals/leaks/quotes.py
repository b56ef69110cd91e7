"""Decide whether a training text quotes a task's item, meaning its question with its answer.

Case, punctuation, labels such as `Question:` and the task's common instructions are ignored. Free
text may differ in a fifth of its words. An item that is made from a template must match exactly,
because the template's other items differ from it by just as little.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from typing import NamedTuple

from mixlab.evals.items import Item
from mixlab.evals.leaks.ngrams import normalize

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
