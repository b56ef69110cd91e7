"""Puts a task to a model, and scores every item."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import InputError
from mixlab.evals.answer_match import is_balanced, is_correct, majority_baseline
from mixlab.evals.attention import MEASURES, AttentionProbe, attention_profile
from mixlab.evals.checks import check_programs, require_fit, time_limit
from mixlab.evals.items import GENERATIVE_JUDGES, Item, Task, Tasks
from mixlab.evals.metrics import ItemScore, score_breakdowns, task_metrics
from mixlab.evals.prompts import derive_seed, encode_pair, few_shot_prompts, tokens_before, with_bos
from mixlab.evals.sandbox import run_program
from mixlab.evals.settings import Scoring
from mixlab.inference.compression import entry_bytes
from mixlab.inference.generation import SamplingParams
from mixlab.inference.prefill import Prompt
from mixlab.inference.responses import Request, Response, run_requests
from mixlab.model.decoder import Decoder

PROBES = 4


class EvalResult(NamedTuple):
    items: list[ItemScore]
    metrics: dict[str, dict[str, float]]
    details: dict[str, Any]
    notes: list[str]


class _Posed(NamedTuple):
    """An item with its examples, ready for the model."""

    item: Item
    score: ItemScore
    request: Request

    @property
    def tokens(self) -> int:
        """The context that it needs."""
        return self.score.tokens + max(map(len, self.request.answers)) - 1


@dataclass
class Evaluator:
    model: Decoder
    tokenizer: Tokenizer
    scoring: Scoring
    run_code: bool = False
    budgets: Mapping[tuple[str, int], int | None] | None = None
    """Bytes by subtask and place, from the arm that is matched. None where it was too long."""
    progress: Callable[[str], None] = lambda line: None
    skips_long: bool = True
    """Otherwise a task of which too little fits the context is refused."""

    def __post_init__(self) -> None:
        self.context = self.scoring.context or self.model.architecture.context

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def losses(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[NDArray[np.float64]]:
        requests = [Request(Prompt(with_bos(self.tokenizer, one)), [other]) for one, other in pairs]
        return [-r.answers[0].logprobs for r in run_requests(self.model, self.tokenizer, requests)]

    def evaluate(self, tasks: Tasks) -> EvalResult:
        if self.run_code and self.scoring.generate:
            check_programs(tasks, self.scoring)
        posed = {name: self.build_requests(name, task) for name, task in tasks.items()}
        if not self.skips_long:
            sizes = {name: [each.tokens for each in own] for name, own in posed.items()}
            require_fit(sizes, self.context)
        pairs = all(task.judge == "exact" for task in tasks.values())
        notes: list[str] = []
        pooled = majority_baseline(tasks.values()) if pairs else None
        for name, task in tasks.items():
            chance = task.chance or (majority_baseline([task]) if pooled is None else pooled)
            self._answer(name, task.model_copy(update={"chance": chance}), posed[name])
            said = [*task.notes, *([] if pairs else self._notes(task, posed[name]))]
            notes += [f"{name}: {note}" if name else note for note in said]
        if pairs:  # whose cases are too many for a note on each
            notes += self._notes(task, [each for own in posed.values() for each in own])
        scores = [each.score for own in posed.values() for each in own]
        answers = (item.answers[0] for task in tasks.values() for item in task.items)
        if pairs and any(set(answer) & set("([{") for answer in answers):
            for score in (score for score in scores if score.output is not None):
                score.balanced = float(is_balanced(score.output or ""))
        metrics, found = task_metrics(scores, pooled=pairs), score_breakdowns(scores)
        if layers := self._attention([each for own in posed.values() for each in own]):
            found["attention"] = [dict(zip(MEASURES, layer, strict=True)) for layer in layers]
            for name, values in zip(MEASURES, zip(*layers, strict=True), strict=True):
                metrics[""][f"attention/{name}"] = statistics.fmean(values)
        return EvalResult(scores, metrics, found, notes)

    def _writes(self, task: Task) -> bool:
        allowed = self.run_code or task.judge != "code"
        return task.judge in GENERATIVE_JUDGES and self.scoring.generate and allowed

    def build_requests(self, name: str, task: Task) -> list[_Posed]:
        scoring, tokenizer, seed = self.scoring, self.tokenizer, self.scoring.seed or 0
        items, posed, room = scoring.select_items(task), [], scoring.max_tokens or task.max_tokens
        if scoring.compress and not any(item.context for item in items):
            raise InputError("its items have no context to compress. Remove `compress`.")
        if self._writes(task) and not room:  # of the whole task, so that `limit` changes no answer
            longest = tokenizer.encode_batch([max(item.answers, key=len) for item in task.items])
            room = 16 + max(map(len, longest)) * 3 // 2
        starts = few_shot_prompts(task, items, scoring.shots, seed)
        for place, (item, start) in enumerate(zip(items, starts, strict=True)):
            item = self._compressed(item)
            text = start + item.context + item.question
            answers = task.scored_answers(item)
            ids, encoded = encode_pair(tokenizer, text, answers)
            if not all(encoded):
                raise InputError(f"item {item.id}: an answer has no tokens. Give it some text.")
            budget = None if self.budgets is None else self.budgets[name, place]
            fits = self.context + 1 - len(ids)
            score = ItemScore(name, item.id, text, len(ids), length=item.length, depth=item.depth)
            score.too_long = max(map(len, encoded)) > fits or bool(self.budgets and not budget)
            score.answers, own_seed = answers, derive_seed(seed, name, place)
            context = tokens_before(tokenizer, start + item.context, ids) if scoring.cache else None
            how = None
            if room and self._writes(task):
                how = SamplingParams(
                    min(room, fits), task.stop, scoring.temperature, 1, own_seed, True
                )
            request = Request(Prompt(ids, context, budget, own_seed), encoded, how)
            needle = item.needle and (item.needle[0] + len(start), item.needle[1] + len(start))
            moved = {"context": start + item.context, "needle": needle}
            posed.append(_Posed(item.model_copy(update=moved), score, request))
        return posed

    def _compressed(self, item: Item) -> Item:
        """Where there is no question, the context's last line stands for one."""
        if self.scoring.compress is None:
            return item
        context, question = item.context, item.question
        if not question:
            cut = context.rstrip().rfind("\n") + 1
            context, question = context[:cut], context[cut:]
        context = self.scoring.compress.shorten(context, question, self) if question else context
        return item.model_copy(update={"context": context, "question": question, "needle": None})

    def _answer(self, name: str, task: Task, posed: Sequence[_Posed]) -> None:
        fitting = [each for each in posed if not each.score.too_long]
        responses = run_requests(
            self.model,
            self.tokenizer,
            [each.request for each in fitting],
            self.scoring.cache,
            timed=True,
            progress=lambda done: self.progress(
                f"{name} {done:,} of {len(fitting):,} items".strip()
            ),
        )
        for (item, score, _), response in zip(fitting, responses, strict=True):
            _judge(task, item, score, response)
            score.cache_ratio = 1 - response.cache_bytes / (score.tokens * entry_bytes(self.model))

    def _notes(self, task: Task, posed: Sequence[_Posed]) -> list[str]:
        fitting = [each for each in posed if not each.score.too_long]
        policy, notes = self.scoring.cache, []
        budgets = [(p.score, p.request.prompt.budget or (policy and policy.bytes)) for p in fitting]
        counted = {
            f"are longer than the context of {self.context:,} tokens and were not scored. Raise "
            "`context`, or lower `shots`": len(posed) - len(fitting),
            "ran out of tokens while answering. `max_tokens` and `context` allow more": sum(
                each.score.ending == "length" for each in fitting
            ),
            "exceed their budget in bytes, since a cache keeps its question and one entry": sum(
                (score.cache_bytes or 0) > budget for score, budget in budgets if budget
            ),
        }
        notes += [f"{n:,} of {len(posed):,} item(s) {what}." for what, n in counted.items() if n]
        if policy and fitting and not any(each.score.cache_ratio for each in fitting):
            notes.append("The cache policy changed nothing: no context is over its budget.")
        if task.judge == "code" and not self.run_code:
            notes.append("Code was scored by likelihood. MIXLAB_RUN_CODE=1 also runs its tests.")
        return notes

    def _attention(self, posed: Sequence[_Posed]) -> list[list[float]]:
        """On a few of the longest items, with their needles nearest the middle."""
        if self.scoring.cache:
            return []
        ranked = sorted(
            (each for each in posed if each.item.needle and not each.score.too_long),
            key=lambda each: (-(each.item.length or 0), abs(0.5 - _depth(each.item))),
        )
        profiles = []
        for item, _, ((ids, *_), (answer, *_), _) in ranked[:PROBES]:
            start, end, asked = (
                tokens_before(self.tokenizer, item.context[:at], ids)
                for at in (*(item.needle or ()), len(item.context))
            )
            probe = AttentionProbe(
                [*ids, *answer[:-1]], (start, end), max(1, min(asked, len(ids) - 1))
            )
            profiles.append(attention_profile(self.model, probe))
        return np.mean(profiles, axis=0).tolist() if profiles else []


def _depth(item: Item) -> float:
    return (item.needle or (0,))[0] / len(item.context) if item.depth is None else item.depth


def _credit(item: Item, scores: Sequence[float]) -> float:
    """Choices that tie share it, so that their order does not matter."""
    best = [c for c, score in zip(item.credit, scores, strict=True) if score == max(scores)]
    return statistics.fmean(best or [math.nan])


def _judge(task: Task, item: Item, score: ItemScore, response: Response) -> None:
    answers = [response.answers[number] for number in range(len(score.answers))]
    score.logprobs = [float(answer.logprobs.sum()) for answer in answers]
    space = score.prompt[len(score.prompt.rstrip()) :]
    right = space + item.answers[item.gold_index]
    score.likelihood = math.exp(score.logprobs[item.gold_index] / len(right))
    score.bytes, score.cache_bytes = len(right.encode()), response.cache_bytes
    score.tokens_per_second = response.tokens_per_second
    if task.judge == "choice":
        sizes = [max(1, len(answer.removeprefix(" "))) for answer in item.answers]
        each = [logprob / size for logprob, size in zip(score.logprobs, sizes, strict=True)]
        score.accuracy, score.accuracy_norm = _credit(item, score.logprobs), _credit(item, each)
    elif task.judge == "greedy":
        score.accuracy = float(answers[0].greedy)
    elif task.judge == "likelihood":
        score.losses = (-answers[0].logprobs).tolist()
    elif writing := response.sequence:
        score.output, score.ending = writing.text, writing.finish_reason
        if task.judge == "code":
            score.tests = run_program(item.full_program(writing.text), time_limit(item), item.tests)
            score.accuracy = float(score.tests == "passed")
        else:
            # BIG-bench searches a text that still has its stop string.
            stop = task.stop[0] if task.pattern and writing.finish_reason == "stop" else ""
            score.accuracy = float(is_correct(task, item, writing.text + stop))
    if score.accuracy is not None:
        score.chance = statistics.fmean(item.credit) if item.credit else task.chance
