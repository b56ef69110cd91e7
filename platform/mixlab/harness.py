"""Lets lm-evaluation-harness score any mixlab model. It needs `pip install 'mixlab[harness]'`.

python -m mixlab.harness --model mixlab --model_args pretrained=MODEL --tasks hellaswag
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from mixlab.data.reading.records import Document
from mixlab.errors import InputError
from mixlab.evals.bpb import score_documents
from mixlab.evals.generation import Generation
from mixlab.evals.prefill import Prompt
from mixlab.evals.prompts import encode_pair, opened, seed_of
from mixlab.evals.responses import Request, Response, respond
from mixlab.evals.settings import Scoring
from mixlab.library import load_model
from mixlab.model.precision import cast_for_inference, resolve_precision


class MixlabLM(LM):  # type: ignore[misc]
    """`cache` is a policy, as in a study. The harness has no way to count a request as too long,
    so one that is stops the run, unless `truncate` allows dropping its start."""

    def __init__(
        self,
        pretrained: str,
        device: str | None = None,
        phase: str | None = None,
        cache: Any = None,
        context: int | None = None,
        truncate: bool = False,
        seed: int = 0,
        batch_size: object = None,  # the harness passes these two to every model
        max_batch_size: object = None,
        precision: str = "auto",
    ) -> None:
        super().__init__()
        import torch

        usable = device if torch.cuda.is_available() else None  # its default is cuda:0
        self.model, self.tokenizer = load_model(
            str(pretrained), device=usable or "auto", phase=phase
        )
        self.precision = resolve_precision(precision, self.model.embedding.device)
        cast_for_inference(self.model, self.precision)
        self.policy = Scoring(cache=cache).cache
        if self.policy and self.policy.match:
            raise InputError("`match` names an arm of a study. Here, give `bytes`.")
        self.context, self.truncate = context or self.model.architecture.context, truncate
        self.seed, self.truncated = seed, 0

    def get_model_info(self) -> dict[str, str]:
        """The harness adds this to the `config` of its results."""
        return {"precision": self.precision}

    def _prompt(self, ids: list[int], after: int, number: int) -> Prompt:
        if (room := self.context + 1 - after) < len(ids):
            if not self.truncate or room < 2:
                raise InputError(
                    f"A request has {len(ids) + after - 1:,} tokens and the context "
                    f"{self.context:,}. Raise `context`, or set `truncate=True`."
                )
            ids, self.truncated = ids[-room:], self.truncated + 1
        return Prompt(ids, seed=seed_of(self.seed, number))

    def _respond(self, requests: Sequence[Request]) -> list[Response]:
        if self.truncated:
            print(f"mixlab: {self.truncated:,} request(s) lost their start.", file=sys.stderr)
        return respond(self.model, self.tokenizer, requests, self.policy)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        asked = []
        for prompt, answer in (request.args for request in requests):
            ids, (end,) = encode_pair(self.tokenizer, prompt, [answer])
            # An item's choices come one by one, and must meet the same eviction.
            asked.append(Request(self._prompt(ids, len(end), len(ids)), [end] if end else []))
        scored = (response.answers.get(0) for response in self._respond(asked))
        return [(float(s.logprobs.sum()), s.greedy) if s else (0.0, True) for s in scored]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """In consecutive pieces of the model's context, as bits per byte is."""
        if self.policy:
            raise InputError("A cache policy needs a prompt, and this task has none. Remove it.")
        documents = [Document("", request.args[0]) for request in requests]
        return [
            -s.bits * math.log(2) for s in score_documents(self.model, self.tokenizer, documents)
        ]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        asked = []
        for number, (text, how) in enumerate(request.args for request in requests):
            stop, most = how.get("until") or [], how.get("max_gen_toks", 256)
            samples = how.get("do_sample", bool(how.get("temperature")))
            prompt = self._prompt(opened(self.tokenizer, self.tokenizer.encode(text)), most, number)
            generation = Generation(
                most,
                [each for each in ([stop] if isinstance(stop, str) else stop) if each],
                how.get("temperature", 1) if samples else 0,
                how.get("top_p", 1),
                prompt.seed,
            )
            asked.append(Request(prompt, (), generation))
        return [response.writing.text for response in self._respond(asked) if response.writing]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    register_model("mixlab")(MixlabLM)
    cli_evaluate()
