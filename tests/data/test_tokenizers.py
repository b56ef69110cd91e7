from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixlab.data.tokenizers import TOKENIZERS
from mixlab.data.tokenizers.bpe import Bpe, equal_sample
from mixlab.data.tokenizers.tokenizer import Corpus
from tests.examples import shards_of

CODE = 'STOP = "<|endoftext|>"\n'
TEXT = (CODE + "  def café():\n\n\treturn 'the end'  \n") * 800


@pytest.fixture(scope="module", params=TOKENIZERS.members.values(), ids=list(TOKENIZERS.members))
def tokenizer(request, tmp_path_factory):
    kind, folder = request.param(), tmp_path_factory.mktemp("tokenizer")
    kind.build([Corpus([TEXT], len(TEXT))], folder)
    loaded = kind.load(folder)
    assert loaded.eos == kind.entries - 1
    return loaded


@given(text=st.text())
def test_any_text_comes_back_exactly(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos not in ids


def test_fault_6_text_never_becomes_a_control_token(tokenizer, tmp_path):
    shards = shards_of(tmp_path / "s", [tokenizer.encode(CODE)], tokenizer.eos)
    _, _, ids = next(shards.documents_from(0))
    assert len(ids) == shards.tokens
    assert ids.tolist().count(tokenizer.eos) == 1
    assert tokenizer.decode(ids) == CODE


def test_cutting_a_long_text_changes_no_token(tmp_path):
    import tokenizers

    notes = Bpe(vocab_size=1000).build([Corpus([TEXT], len(TEXT))], tmp_path)
    whole = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert Bpe(vocab_size=1000).load(tmp_path).encode(TEXT) == whole
    assert "of the tokenizer's 1,000 entries" in notes[0]


def test_bpe_learns_from_sources_equally_whatever_their_size():
    corpora = [Corpus(["a" * 100] * 1000, 100_000), Corpus(["b" * 100] * 7, 700)]
    assert Counter("".join(equal_sample(corpora, 20_000))) == {"a": 20_000, "b": 20_000}
