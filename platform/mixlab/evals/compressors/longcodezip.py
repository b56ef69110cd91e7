"""LongCodeZip (arXiv 2510.00446), which prunes code by function and then by block."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mixlab.data.languages import ParsedLanguage, definitions
from mixlab.evals.compressors.compressor import Compressor, LanguageModel
from mixlab.settings import Real

MIN_LINES = 5  # A shorter function is not split into blocks.

Floats = NDArray[np.float64]


def knapsack(sizes: Sequence[int], values: Sequence[float], room: int) -> list[int]:
    """Return the indices, in order, of the most valuable subset that fits in `room`."""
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


def _rescale(scores: Floats) -> Floats:
    """Rescale scores to the range from 0 to 1."""
    spread = np.ptp(scores) if len(scores) else 0
    return (scores - scores.min()) / spread if spread else np.full(len(scores), 0.5)


class LongCodeZip(Compressor):
    """This keeps the code that most lowers the model's perplexity on the question."""

    kind: Literal["longcodezip"] = "longcodezip"
    language: Literal[ParsedLanguage] = "python"
    """The language whose grammar is used to find the functions."""
    fine: Real = Field(default=0.8, gt=0, le=1)
    """The share of the selected functions' tokens that remains after blocks are pruned."""
    alpha: Real = Field(default=0.2, ge=0)
    """A block starts at a line whose perplexity exceeds that of both its neighbours by this many
    standard deviations of the function's lines."""
    beta: Real = Field(default=0.5, ge=0, le=1)
    """How much more of the budget the most relevant function gets."""

    def compress(self, context: str, question: str, budget: int, model: LanguageModel) -> str:
        asked = model.encode(question)[-max(1, model.context // 4) :]

        def relevance(texts: Sequence[str]) -> Floats:
            """Return the approximate mutual information, PPL(question) - PPL(question | text)."""
            room = model.context - len(asked)
            pairs = [(model.encode(text)[:room], asked) for text in ("", *texts)]
            perplexities = np.exp([losses.mean() for losses in model.losses(pairs)])
            gains: Floats = perplexities[0] - perplexities[1:]
            return gains

        functions = list(self._functions(context, model))
        scores, sizes = relevance(functions), [len(model.encode(text)) for text in functions]
        chosen: list[int] = []
        room = budget / self.fine
        for index in np.argsort(-scores, kind="stable").tolist():
            if sizes[index] <= room or not chosen:
                chosen.append(index)
                room -= sizes[index]
        blocks = {n: self._blocks(functions[n], model) for n in chosen}
        values_of = {n: _rescale(relevance(b)) + 1e-6 for n, b in blocks.items() if len(b) > 1}
        weights = dict(zip(chosen, 1 + self.beta * (2 * _rescale(scores[chosen]) - 1), strict=True))

        # Placeholders and joins cost tokens too, so lower the target until the whole text fits.
        target = budget
        while target > 0:
            kept = _select_blocks(target, blocks, values_of, weights, model)
            parts = (part for n in range(len(functions)) for part in kept.get(n, [None]))
            gap = "# ...\n" if self.language == "python" else "// ...\n"
            runs = groupby(parts, bool)
            text = "".join("".join(map(str, run)) if stays else gap for stays, run in runs)
            if (over := len(model.encode(text)) - budget) <= 0:
                return text
            target -= over
        return ""

    def _functions(self, context: str, model: LanguageModel) -> Iterator[str]:
        """Split the text around each definition, and again where a piece is too long to score."""
        source = context.encode()
        edges = {0, len(source)}
        for _, start, end in definitions(source, self.language):
            edges |= {start, source.find(b"\n", end - 1) + 1}
        text, size = "", 0
        for start, end in pairwise(sorted(edges)):
            for number, line in enumerate(source[start:end].decode().splitlines(keepends=True)):
                own = len(model.encode(line))
                parts = (
                    not number and source[start:end].strip()
                ) or size + own > model.context // 2
                if text and parts:
                    yield text
                    text, size = "", 0
                text, size = text + line, size + own
        yield text

    def _blocks(self, function: str, model: LanguageModel) -> list[str]:
        """Split a function into blocks at the lines where its perplexity peaks."""
        lines = function.splitlines(keepends=True)
        if sum(bool(line.strip()) for line in lines) < MIN_LINES:
            return [function]
        encoded = [model.encode(line) for line in lines]
        (losses,) = model.losses([([], [id_ for ids in encoded for id_ in ids])])
        ends = np.cumsum([len(ids) for ids in encoded])[:-1]
        perplexity = np.exp([part.mean() for part in np.split(losses, ends)])
        rise = perplexity[1:-1] - np.maximum(perplexity[:-2], perplexity[2:])
        starts = 1 + np.flatnonzero(rise > self.alpha * perplexity.std())
        return ["".join(lines[a:b]) for a, b in pairwise([0, *starts.tolist(), len(lines)])]


def _select_blocks(
    budget: int,
    blocks: dict[int, list[str]],
    values_of: dict[int, Floats],
    weights: dict[int, float],
    model: LanguageModel,
) -> dict[int, list[str | None]]:
    """Return each function's blocks, with None for those removed. Small ones are never split."""
    sizes = {n: [len(model.encode(block)) for block in own] for n, own in blocks.items()}
    kept: dict[int, list[str | None]] = {}
    for n in blocks:
        if n not in values_of and sizes[n][0] <= budget:
            kept[n], budget = [blocks[n][0]], budget - sizes[n][0]
    large = list(values_of)
    for place, n in enumerate(large):  # Unused budget passes to the next function.
        demands = [weights[later] * sum(sizes[later]) for later in large[place:]]
        room = min(sum(sizes[n]), int(budget * demands[0] / (sum(demands) or 1)))
        picked = knapsack(sizes[n], values_of[n].tolist(), room)
        kept[n] = [block if index in picked else None for index, block in enumerate(blocks[n])]
        budget -= sum(sizes[n][index] for index in picked)
    return kept
