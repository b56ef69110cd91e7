import pytest

from mixlab import InputError
from mixlab.data.documents import split_documents, stored_documents
from mixlab.data.reading import Document
from mixlab.evals.held_out import held_out_sample


def split(folder, texts):
    folder.mkdir(exist_ok=True)
    split_documents(lambda: (Document(str(i), text) for i, text in enumerate(texts)), folder)
    return [[text for _, text in stored_documents(folder, part)] for part in ("train", "held_out")]


def test_two_percent_is_held_out_whatever_the_order_or_the_other_documents(tmp_path):
    texts = [f"document {n}" for n in range(5000)]
    train, held_out = split(tmp_path / "a", texts)
    assert sorted(train + held_out) == sorted(texts)
    assert 70 < len(held_out) < 130
    again = split(tmp_path / "b", texts[::-1] + texts[:2500] + ["more"])
    assert set(again[1]) - {"more"} == set(held_out)
    assert not set(again[0]) & set(again[1])


@pytest.mark.parametrize("count", [2, 3, 10])
def test_a_small_source_keeps_documents_on_both_sides(tmp_path, count):
    train, held_out = split(tmp_path, [f"text {n}" for n in range(count)])
    assert (len(train), len(held_out)) == (count - 1, 1)


def test_a_lone_document_gives_up_its_end(tmp_path):
    assert split(tmp_path, ["a" * 98 + "bc"]) == [["a" * 98], ["bc"]]


def test_fault_11_an_empty_source_is_refused(tmp_path):
    with pytest.raises(InputError, match="no text"):
        split(tmp_path, [])


def test_scoring_is_capped_in_bytes_and_spread_over_documents(tmp_path):
    _, held_out = split(tmp_path, [f"{n} " + "é" * 500 for n in range(2000)])
    assert [text for _, text in held_out_sample(tmp_path, 10**9)] == held_out
    sample = held_out_sample(tmp_path, 1600)
    assert len(sample) == 16
    assert 1600 - 16 <= sum(len(text.encode()) for _, text in sample) <= 1600
    assert all(any(whole.startswith(text) for whole in held_out) for _, text in sample)
