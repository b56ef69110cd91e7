import math

import pytest
import torch

from mixlab.data.reading.records import Document
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.evals.bpb import bits_per_byte, score_documents
from tests.examples import lively_model, small_layouts

TOKENIZER = Bytes().load(None)


def test_fault_13_bytes_are_counted_in_utf8():
    model = lively_model(vocab_size=257)
    with torch.no_grad():  # every state is all ones, which gives 0 for each byte and EOS no chance
        for name, weight in model.named_parameters():
            weight.fill_(name in ("embedding", "norm.weight"))
        model.head[256] = -10
    scores = score_documents(model, TOKENIZER, [Document("a", "é€")])
    assert scores[0].bytes == 5
    assert bits_per_byte(scores) == pytest.approx(8.0, abs=1e-6)


@pytest.mark.parametrize("layout", small_layouts(), ids=lambda layout: layout.kind)
def test_each_document_scores_as_it_would_alone_by_its_logits(layout):
    model = lively_model(layout, vocab_size=257)
    texts = [
        "short",
        "x",
        "a longer text that needs more than two rows of thirty-two tokens, é",
        "end",
    ]
    scores = score_documents(model, TOKENIZER, [Document(text, text) for text in texts])
    for text, score in zip(texts, scores, strict=True):
        ids, nats = torch.tensor([256, *text.encode()]), 0
        for inputs, targets in zip(ids[:-1].split(32), ids[1:].split(32), strict=True):
            logits = model.logits(inputs[None])[0]
            nats += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        assert score.bits == pytest.approx(nats / math.log(2), rel=1e-5)
