"""LongCodeZip (arXiv 2510.00446): the functions that explain the question, then their blocks."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mixlab.data.languages import ParsedLanguage, definitions
from mixlab.evals.compressors.compressor import Compressor, LanguageModel
from mixlab.settings import Real

SMALL = 5  # lines

Floats = NDArray[np.float64]


def knapsack(sizes: Sequence[int], values: Sequence[float], room: int) -> list[int]:
    """The indices, in order, of the most valuable set that fits."""
    best, took = np.zeros(room + 1), np.zeros((len(sizes), room + 1), bool)
    for index, (size, value) in enumerate(zip(sizes, values, strict=True)):
        if size <= room:
            with_it = best[: room + 1 - size] + value
            took[index, size:] = with_it > best[size:]
            best[size:] = np.maximum(best[size:], with_it)
    chosen = []
    for index in reversed(range(len(sizes))):
        if took[index, room]:
            chosen.append(index)
            room -= sizes[index]
    return chosen[::-1]


def _unit(scores: Floats) -> Floats:
    spread = np.ptp(scores) if len(scores) else 0
    return (scores - scores.min()) / spread if spread else np.full(len(scores), 0.5)


class LongCodeZip(Compressor):
    """Keeps the code that most lowers the model's perplexity of the question."""

    kind: Literal["longcodezip"] = "longcodezip"
    language: Literal[ParsedLanguage] = "python"
    """Its grammar finds the functions."""
    fine: Real = Field(default=0.8, gt=0, le=1)
    """The share of the chosen functions that survives the choice of blocks."""
    alpha: Real = Field(default=0.2, ge=0)
    """A block starts at a line whose perplexity exceeds both its neighbours' by so many of the
    function's standard deviations."""
    beta: Real = Field(default=0.5, ge=0, le=1)
    """How much more of the budget the most relevant function gets."""

    def compress(self, context: str, question: str, budget: int, reader: LanguageModel) -> str:
        asked = reader.encode(question)[-max(1, reader.context // 4) :]

        def relevance(texts: Sequence[str]) -> Floats:
            """Approximate mutual information: PPL(question) - PPL(question | text)."""
            room = reader.context - len(asked)
            pairs = [(reader.encode(text)[:room], asked) for text in ("", *texts)]
            perplexities = np.exp([losses.mean() for losses in reader.losses(pairs)])
            gains: Floats = perplexities[0] - perplexities[1:]
            return gains

        functions = list(self._functions(context, reader))
        scores, sizes = relevance(functions), [len(reader.encode(text)) for text in functions]
        chosen: list[int] = []
        room = budget / self.fine
        for index in np.argsort(-scores, kind="stable").tolist():
            if sizes[index] <= room or not chosen:
                chosen.append(index)
                room -= sizes[index]
        blocks = {n: self._blocks(functions[n], reader) for n in chosen}
        worth = {n: _unit(relevance(b)) + 1e-6 for n, b in blocks.items() if len(b) > 1}
        weights = dict(zip(chosen, 1 + self.beta * (2 * _unit(scores[chosen]) - 1), strict=True))

        # Placeholders and joins take tokens too, so the aim falls until the whole fits.
        aim = budget
        while aim > 0:
            kept = _within(aim, chosen, blocks, worth, weights, reader)
            parts = (part for n in range(len(functions)) for part in kept.get(n, [None]))
            gap = "# ...\n" if self.language == "python" else "// ...\n"
            runs = groupby(parts, bool)
            text = "".join("".join(map(str, run)) if stays else gap for stays, run in runs)
            if (over := len(reader.encode(text)) - budget) <= 0:
                return text
            aim -= over
        return ""

    def _functions(self, context: str, reader: LanguageModel) -> Iterator[str]:
        """The text, cut around each definition, and again where a piece outgrows the model."""
        source = context.encode()
        edges = {0, len(source)}
        for _, start, end in definitions(source, self.language):
            edges |= {start, source.find(b"\n", end - 1) + 1}
        text, size = "", 0
        for start, end in pairwise(sorted(edges)):
            for number, line in enumerate(source[start:end].decode().splitlines(keepends=True)):
                own = len(reader.encode(line))
                parts = (
                    not number and source[start:end].strip()
                ) or size + own > reader.context // 2
                if text and parts:
                    yield text
                    text, size = "", 0
                text, size = text + line, size + own
        yield text

    def _blocks(self, function: str, reader: LanguageModel) -> list[str]:
        lines = function.splitlines(keepends=True)
        if sum(bool(line.strip()) for line in lines) < SMALL:
            return [function]
        encoded = [reader.encode(line) for line in lines]
        (losses,) = reader.losses([([], [id_ for ids in encoded for id_ in ids])])
        ends = np.cumsum([len(ids) for ids in encoded])[:-1]
        surprise = np.exp([part.mean() for part in np.split(losses, ends)])
        rise = surprise[1:-1] - np.maximum(surprise[:-2], surprise[2:])
        starts = 1 + np.flatnonzero(rise > self.alpha * surprise.std())
        return ["".join(lines[a:b]) for a, b in pairwise([0, *starts.tolist(), len(lines)])]


def _within(
    budget: int,
    chosen: list[int],
    blocks: dict[int, list[str]],
    worth: dict[int, Floats],
    weights: dict[int, float],
    reader: LanguageModel,
) -> dict[int, list[str | None]]:
    """Each function's blocks, with None for those that go. Small functions stay or go whole."""
    sizes = {n: [len(reader.encode(block)) for block in blocks[n]] for n in chosen}
    kept: dict[int, list[str | None]] = {}
    for n in chosen:
        if n not in worth and sizes[n][0] <= budget:
            kept[n], budget = [blocks[n][0]], budget - sizes[n][0]
    large = [n for n in chosen if n in worth]
    for place, n in enumerate(large):  # what one leaves unused goes to the next
        wishes = [weights[later] * sum(sizes[later]) for later in large[place:]]
        room = min(sum(sizes[n]), int(budget * wishes[0] / (sum(wishes) or 1)))
        picked = knapsack(sizes[n], worth[n].tolist(), room)
        kept[n] = [block if index in picked else None for index, block in enumerate(blocks[n])]
        budget -= sum(sizes[n][index] for index in picked)
    return kept
