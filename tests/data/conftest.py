import json

import pytest
import tokenizers

from mixlab.data.sources.locations import find_files
from mixlab.data.tokenizers.pretrained import find_tokenizer_file
from tests.data.corpora import prose


@pytest.fixture
def vocabulary(tmp_path):
    """A folder as transformers saves one, with EOS as its first id, and its tokenizer."""
    own, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    own.pre_tokenizer, own.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|end|>", "<|endoftext|>"],
        initial_alphabet=level.alphabet(),
        show_progress=False,
    )
    own.train_from_iterator([prose(0)], trainer)
    own.enable_truncation(4)
    (folder := tmp_path / "vocabulary").mkdir()
    own.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))
    return folder, find_tokenizer_file(str(folder), lambda name: find_files(name, tmp_path)).load(
        None
    )
