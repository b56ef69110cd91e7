"""Tries a model on tasks here and now, outside any study. Nothing is cached or recorded."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixlab.data.reading.records import Document
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.locations import find_files
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import InputError
from mixlab.evals.checks import check_programs, check_tasks
from mixlab.evals.fake_quant import Quantization, quantize
from mixlab.evals.idle import ineffective_settings
from mixlab.evals.leaks.items import ItemIndex, leak_note, without_items
from mixlab.evals.leaks.texts import TextIndex
from mixlab.evals.prompts import sample_passages
from mixlab.evals.settings import Scoring
from mixlab.evals.tasks.file import TaskFile
from mixlab.evals.tasks.kind import CorpusTask, GeneratedTask, TaskKind
from mixlab.evals.tasks.splits import Splits
from mixlab.local.inspection import run_scratch_step
from mixlab.steps.data.documents import ReadDocuments, shards_of
from mixlab.steps.evals.leaks import count_bytes, iter_texts, require_text
from mixlab.steps.evals.task import generate_tasks, text_for_tasks, text_to_score
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore
from mixlab.storage.folder import FolderStorage

if TYPE_CHECKING:
    from mixlab.evals.evaluator import EvalResult
    from mixlab.model.decoder import Decoder


@dataclass
class AdHocEval:
    """Files are read at once, so that a slip in one shows before the model is loaded."""

    kinds: Mapping[str, TaskKind]
    scoring: Scoring
    quantization: Quantization | None = None
    skips_long: bool = False
    corpora: Sequence[ArtifactHandle] = ()
    """What the model was trained on. Text and items that these repeat are not scored."""
    rounding: dict[str, Any] = field(default_factory=dict)
    """What quantizing found, once it has run."""

    def __post_init__(self) -> None:
        self._locate, self._read = partial(find_files, folder=Path.cwd()), {}
        for name, kind in self.kinds.items():
            if isinstance(kind, TaskFile):
                self._read[name] = kind.read(self._locate(kind.address))
            elif isinstance(kind, Splits):
                raise InputError(f"{name} needs fine-tuning. List it in a study's `evals`.")
            elif not isinstance(kind, GeneratedTask):
                raise InputError(f"{name} needs a study's sources. Here, use the task `position`.")

    def refuse_unused_flags(self, run_code: bool, flags: Collection[str]) -> None:
        """Takes the settings that flags have set. Each must bear on one of the tasks."""
        made = [kind.judge for kind in self.kinds.values() if isinstance(kind, GeneratedTask)]
        judges = {task.judge for tasks in self._read.values() for task in tasks.values()}
        if "run_code" in flags and not ("code" in judges and self.scoring.generate):
            raise InputError("--run-code has no effect: no program is written. Remove it.")
        used = {*judges, *filter(None, made)} - ({"code"} if not run_code else set())
        idle = ineffective_settings(self.scoring, None if None in made else used, draws=bool(made))
        if key := next((key for key in idle if key in flags), None):
            raise InputError(f"--{key.replace('_', '-')} has no effect: {idle[key]}. Remove it.")

    def _training_text(self) -> Iterator[str]:
        return iter_texts([shard for corpus in self.corpora for shard in shards_of(corpus)])

    def _text(self, kind: CorpusTask) -> list[Document]:
        address = kind.text or "builtin:prose"
        step = text_for_tasks(ReadDocuments.of(address, Reading(), self._locate), address)
        with tempfile.TemporaryDirectory(prefix="mixlab-task-") as scratch:
            read = run_scratch_step(
                ArtifactStore(FolderStorage(Path(scratch))), step, {}, lambda _: None
            )
            documents = text_to_score(read)
        if not (kind.scores_text and self.corpora):
            return documents
        index = TextIndex([documents])
        (left,) = index.without_copies(index.search(self._training_text()))
        require_text(address, count_bytes(documents), count_bytes(left))
        return left

    def run(
        self, model: "Decoder", tokenizer: Tokenizer, run_code: bool, say: Callable[[str], None]
    ) -> Iterator[tuple[str, "EvalResult"]]:
        from mixlab.evals.evaluator import Evaluator

        examiner, tasks = Evaluator(model, tokenizer, self.scoring, run_code), dict(self._read)
        leaked: dict[str, set[int]] = {}
        for name, kind in self.kinds.items():
            if isinstance(kind, GeneratedTask):
                texts = self._text(kind) if isinstance(kind, CorpusTask) else []
                seed = self.scoring.seed or 0
                tasks[name] = generate_tasks(kind, texts, tokenizer, examiner.context, seed)
            elif self.corpora:
                say(f"{name}: searching the run's training text for its items")
                leaked[name] = ItemIndex(tasks[name]).search(self._training_text())
                tasks[name] = without_items(tasks[name], leaked[name])
        examiner.skips_long = self.skips_long
        for name, own in tasks.items():
            try:
                check_tasks(
                    own, tokenizer, self.scoring, examiner.context, skips_long=self.skips_long
                )
                if run_code and self.scoring.generate:
                    check_programs(own, self.scoring)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        passages = sample_passages(tasks[next(iter(self.kinds))], tokenizer)
        self.rounding = quantize(model, self.quantization, passages)
        for name in self.kinds:
            examiner.progress = partial(lambda task, line: say(f"{task}: {line}"), name)
            evaluated = examiner.evaluate(tasks[name])
            if count := len(leaked.get(name, ())):
                evaluated.notes.append(leak_note(count, self._read[name]))
                evaluated.details["leaked"] = count
            yield name, evaluated
