"""Fill-in-the-middle on syntax-tree spans, after Gong et al. (arXiv 2506.00204)."""

import bisect
import itertools
import random
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from mixlab.data.languages import has_grammar, parse, walk
from mixlab.data.reading.records import Document
from mixlab.data.transforms.fim import CharRange, Filling, random_span
from mixlab.data.transforms.transform import TransformResult
from mixlab.settings import Real

if TYPE_CHECKING:
    from tree_sitter import Node


class _SyntaxTree:
    """A syntax tree whose spans are given in characters, although the parser counts bytes."""

    def __init__(self, text: str, language: str) -> None:
        data = text.encode()
        self.root = parse(data, language)
        self.starts = np.flatnonzero(np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80)
        inner = (n for n in walk(self.root) if n.named_child_count and n.parent)
        self.nodes = [(node.start_byte, node.end_byte) for node in inner]

    def _in_characters(self, span: CharRange) -> CharRange:
        low, high = np.searchsorted(self.starts, span).tolist()
        return low, high

    def one_node(self, start: int, end: int, rng: random.Random) -> CharRange | None:
        """Sample one inner node of the chunk, with a probability proportional to its length."""
        low, high = self.starts[[start, end]].tolist()
        since, until = (bisect.bisect_left(self.nodes, n, key=min) for n in (low, high))
        if not (within := [span for span in self.nodes[since:until] if span[0] < span[1] <= high]):
            return None
        reach = list(itertools.accumulate(last - first for first, last in within))
        return self._in_characters(within[bisect.bisect(reach, rng.random() * reach[-1])])

    def aligned(self, start: int, end: int, rng: random.Random) -> CharRange | None:
        """Return the run of sibling nodes that best overlaps a random span."""
        bounds = self.starts[[start, end, *random_span(start, end, rng)]].tolist()
        first, last, low, high = bounds
        cover: Node = self.root.descendant_for_byte_range(low, high) or self.root
        spans = [(node.start_byte, node.end_byte) for node in cover.children or [cover]]
        if not (spans := [span for span in spans if first <= span[0] < span[1] <= last]):
            return None
        # The best run starts at one of the two starts around `low`, and likewise ends.
        i = bisect.bisect([a for a, _ in spans], low)
        j = bisect.bisect([b for _, b in spans], high)
        choices = [
            (a, b)
            for a, _ in spans[max(0, min(i, j) - 1) : i + 1]
            for _, b in spans[max(0, j - 1) : max(i, j) + 1]
            if a < b
        ]

        def overlap(run: CharRange) -> float:
            shared = min(run[1], high) - max(run[0], low)
            return float(shared / (max(run[1], high) - min(run[0], low)))

        return self._in_characters(max(choices, key=overlap))


class AstFim(Filling):
    """Acts like `fim`, but most middles are whole nodes of the syntax tree. Code that does not
    parse gets random middles."""

    kind: Literal["ast_fim"] = "ast_fim"
    rate: Real = Field(default=0.7, ge=0, le=1)
    """The share of chunks that are rearranged."""
    syntactic: Real = Field(default=0.9, ge=0, le=1)
    """The share of middles that follow the syntax: half one node, and half a run of siblings."""

    def apply(
        self, document: Document, language: str | None, rng: random.Random
    ) -> TransformResult:
        tree = _SyntaxTree(document.text, language) if language and has_grammar(language) else None
        usable = tree is not None and not tree.root.has_error

        def middle(start: int, end: int) -> CharRange:
            if tree and usable and rng.random() < self.syntactic:
                ways = [tree.one_node, tree.aligned][:: 1 if rng.random() < 0.5 else -1]
                for way in ways:
                    if span := way(start, end, rng):
                        return span
            return random_span(start, end, rng)

        return TransformResult(self.rearrange(document.text, middle, rng), usable)
