import numpy as np
import pytest

import mixlab
from mixlab.data.encoder import ShardEncoder
from mixlab.data.reading.records import Document
from mixlab.data.shards import write_index
from mixlab.data.tokenizers.library import LibraryTokenizer
from mixlab.data.transforms.ast_fim import AstFim
from mixlab.data.transforms.fim import Fim
from tests.checkpoints import byte_level, sentencepiece
from tests.examples import stored_documents, write_study

SPACING = {
    "metaspace": lambda: sentencepiece("</s>"),
    "normalizer": lambda: sentencepiece("</s>", normalizes=True),
    "byte level": lambda: byte_level("</s>", prefix_space=True),
}
PROGRAM = "def area(w, h):\n    side = w * h\n    return side\n" * 3


def loaded(own, piece=8192):
    return LibraryTokenizer(own.to_str(), own.token_to_id("</s>"), own.get_vocab_size(), piece)


@pytest.mark.parametrize("make", SPACING.values(), ids=SPACING)
@pytest.mark.parametrize("kind", [Fim, AstFim])
@pytest.mark.parametrize("rate", [1, 0.5])
def test_filling_adds_no_space_inside_a_program(tmp_path, make, kind, rate):
    tokenizer = loaded(make())
    encoder = ShardEncoder(tokenizer, [kind(rate=rate, chunk=24)], "python")
    write_index([encoder.write([Document("a", PROGRAM)], "0", tmp_path)], tokenizer.eos, tmp_path)
    text = ""
    for ids in stored_documents(tmp_path):
        shown = tokenizer.decode(ids, controls=True, continues=True)
        front, _, middle = shown.partition("<MID>")
        prefix, _, suffix = front.removeprefix("<PRE>").partition("<SUF>")
        text += prefix + middle + suffix
    assert text == PROGRAM or (rate < 1 and text == f" {PROGRAM}")


@pytest.mark.parametrize("make", SPACING.values(), ids=SPACING)
def test_a_long_text_gains_no_space_where_it_is_cut(make):
    text = "one\ntwo three\nfour" * 9
    (cut,), (whole,) = (loaded(make(), piece=n).encode_batch([text]) for n in (8, 999))
    assert np.array_equal(cut, whole)


def test_only_shards_that_had_such_spaces_get_new_keys(tmp_path):
    def changed(own, *transforms):
        own.save(str(tmp_path / "tokenizer.json"))
        source = {"path": "code.jsonl", "transforms": transforms}
        tokenizer = {"kind": "pretrained", "name": "tokenizer.json"}
        study = write_study(tmp_path, sources={"code": source, "text": source}, tokenizer=tokenizer)
        steps = (node.step for node in mixlab.plan(study).nodes if node.step.kind == "tokenize")
        return {step.omits_prefix_space for step in steps}

    assert changed(sentencepiece("</s>"), "fim") == {True}
    assert changed(sentencepiece("</s>")) == changed(byte_level("</s>"), "fim") == {False}
