"""Writes on from a batch of prompts, a token at a time."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixlab.data.tokenizers.conventions import GENERATION_CONFIG
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import MixlabError
from mixlab.exchange.generation_config import logits_processors
from mixlab.inference.cache import KVCache
from mixlab.inference.forward import forward_cached, output_logits
from mixlab.inference.prefill import PrefillResult
from mixlab.model.decoder import Decoder
from mixlab.model.placement import to_device

FinishReason = Literal["eos", "stop", "length"]


class SamplingParams(NamedTuple):
    max_tokens: int
    stop: Sequence[str] = ()
    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    """Each text has its own, so that it does not depend on the rest of its batch."""
    after_space: bool = False
    """Look for a stop only once something other than whitespace has been written."""
    top_k: int = 0
    """Sample from so many of the likeliest tokens, before `top_p`. 0 takes them all."""


class SequenceState:
    """One text on its way."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], how: SamplingParams) -> None:
        self.tokenizer, self.params, self.rng = tokenizer, how, np.random.default_rng(how.seed)
        self.prompt, conventions = list(prompt), tokenizer.conventions
        # Some tokenizers drop the space that a text starts with, but this one may follow text.
        self._continues = self.prompt not in ([], [tokenizer.opening.token])
        self._ends = [tokenizer.eos, *conventions.ends]
        self.processors = logits_processors(
            conventions.file(GENERATION_CONFIG), len(prompt), conventions.ends or self._ends
        )
        self.ids: list[int] = []
        self.text = ""
        """As far as it is certain: never half a character, nor what may become a stop."""
        self.finish_reason: FinishReason | None = None

    def append(self, token: int) -> None:
        self.ids.append(token)
        text = self.tokenizer.decode(self.ids, continues=self._continues)
        start = len(text) - len(text.lstrip()) if self.params.after_space else 0
        if stops := [at for stop in self.params.stop if (at := text.find(stop, start)) >= 0]:
            self.text, self.finish_reason = text[: min(stops)], "stop"
        elif token in self._ends or len(self.ids) >= self.params.max_tokens:
            self.text, self.finish_reason = text, "eos" if token in self._ends else "length"
        else:
            text = text.rstrip("\ufffd")
            begun = (n for s in self.params.stop for n in range(len(s)) if text.endswith(s[:n]))
            self.text = text[: len(text) - max(begun, default=0)]


def choose_tokens(logits: Tensor, texts: Sequence[SequenceState]) -> list[int]:
    """Each text's next token, with one read from the device. logits: [texts, vocabulary]"""
    if any(text.processors for text in texts):
        logits = torch.cat(list(map(_process, logits.float().cpu(), texts))).to(logits.device)
    peaks, tokens = logits.max(dim=1)
    if rows := [row for row, text in enumerate(texts) if text.params.temperature]:
        index = to_device(np.array(rows), logits.device)
        tokens[index] = _sample(logits[index], [texts[row] for row in rows])
    chosen: list[int] = torch.where(peaks.isfinite(), tokens, -1).tolist()
    if min(chosen) < 0:
        raise MixlabError("The model's logits are not finite.")
    return chosen


def _process(logits: Tensor, text: SequenceState) -> Tensor:
    """Applies a published model's own rules to one text's logits. Gives [1, vocabulary]."""
    ids, scores = torch.tensor([text.prompt + text.ids]), logits[None]
    for processor in text.processors:
        scores = processor(ids, scores)
    return scores


def _sample(logits: Tensor, texts: Sequence[SequenceState]) -> Tensor:
    settings = np.array([(t.params.temperature, t.params.top_p, t.rng.random()) for t in texts])
    temperature, top_p, draw = to_device(settings, logits.device)[..., None].unbind(1)
    logits = logits.to(torch.float64, copy=True)
    for own, text in zip(logits, texts, strict=True):
        if 0 < text.params.top_k < len(own):
            own.masked_fill_(own < own.topk(text.params.top_k).values[-1], -torch.inf)
    chances = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).softmax(dim=1)
    if any(text.params.top_p < 1 for text in texts):
        falling, order = chances.sort(dim=1, descending=True, stable=True)
        beyond = (falling.cumsum(1) - falling >= top_p) & (top_p < 1)
        chances.scatter_(1, order, falling.masked_fill_(beyond, 0))
    reached = chances.cumsum(1)
    return torch.searchsorted(reached, draw * reached[:, -1:], right=True)[:, 0]


@torch.inference_mode()
def generate(
    model: Decoder, starts: Sequence[PrefillResult], texts: Sequence[SequenceState]
) -> Iterator[None]:
    """Pauses after each token. A text that has ended leaves the batch."""
    room = max(text.params.max_tokens for text in texts)
    cache = KVCache.stack([start.cache for start in starts], room)
    states, going = torch.stack([start.state for start in starts]), list(texts)
    weight = model.output_weight
    while True:
        tokens = choose_tokens(output_logits(states, weight), going)
        for text, token in zip(going, tokens, strict=True):
            text.append(token)
        yield
        if not (rows := [row for row, text in enumerate(going) if not text.finish_reason]):
            return
        if len(rows) < len(going):
            cache.keep_rows(rows)
            going = [going[row] for row in rows]
        states = forward_cached(model, cache, [text.ids[-1:] for text in going])[:, 0]
