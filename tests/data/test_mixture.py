from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixlab import InputError
from mixlab.data.batches import Batches
from mixlab.data.mixture import Mixture, interleave
from mixlab.data.packed import ConcatenatedRows
from tests.examples import shards_of


def quotas(share, tokens, context=100, batch=4, **settings):
    mixture = Mixture(shares={"code": share, "text": "rest"}, tokens=tokens, **settings)
    return mixture.quotas(["text", "code"], context, batch)


def test_fault_4_shares_count_tokens_not_documents(tmp_path):
    sources = [
        shards_of(tmp_path / "a", [[1] * 9] * 3000),
        shards_of(tmp_path / "b", [[2] * 999] * 30),
    ]
    batches = Batches(
        [ConcatenatedRows(s, 100, 0) for s in sources], list(quotas(0.5, 20_000).values()), 4
    )
    tokens = [0, 0]
    for step in range(batches.steps):
        for source, segments in batches.at(step):
            tokens[source] += sum(segment.scored for segment in segments)
    assert tokens == [10_000, 10_000]


def test_the_papers_additive_arm_has_165b_tokens_and_33b_of_code():
    batch = 256 * 4096
    tokens = {name: n * 4096 for name, n in quotas(0.2, "132B", 4096, 256, hold="text").items()}
    assert 0 <= tokens["text"] - 132e9 < batch
    assert abs(tokens["code"] - 33e9) < 1.25 * batch
    control = quotas(0.2, "132B", 4096, 256, hold="text", replace={"code": "text"})
    assert control == {"text": sum(tokens.values()) // 4096, "code": 0}


@given(percent=st.integers(0, 99), tokens=st.integers(10**4, 10**12), batch=st.integers(1, 300))
def test_rounding_never_changes_what_is_held(percent, tokens, batch):
    whole = quotas(0, tokens, batch=batch)["text"]
    assert whole % batch == 0
    assert 0 <= whole * 100 - tokens < batch * 100
    competitive = quotas(percent / 100, tokens, batch=batch)
    assert sum(competitive.values()) == whole
    assert abs(competitive["code"] - Fraction(whole * percent, 100)) < 1
    additive = quotas(percent / 100, tokens, batch=batch, hold="text")
    assert additive["text"] == whole
    assert additive["code"] % batch == 0
    assert 0 <= additive["code"] - Fraction(whole * percent, 100 - percent) < batch


def test_a_share_that_rounds_to_nothing_is_refused():
    with pytest.raises(InputError, match="less than one sequence"):
        quotas(0.001, 1000)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(1, 9))
def test_any_slice_of_the_order_equals_sorting_it_whole(counts, size):
    times = [(Fraction(2 * k + 1, 2 * n), s, k) for s, n in enumerate(counts) for k in range(n)]
    whole = [(source, k) for _, source, k in sorted(times)]
    for start in range(0, len(whole), size):
        assert (
            interleave(counts, start, min(start + size, len(whole))) == whole[start : start + size]
        )


def test_arms_with_one_seed_share_each_sources_order(tmp_path):
    text, code = (shards_of(tmp_path / name, [[1] * 7] * 100) for name in ("text", "code"))

    def text_order(sources, counts):
        batches = Batches([ConcatenatedRows(shards, 8, 5) for shards in sources], counts, 4)
        drawn = [one for step in range(batches.steps) for one in batches.at(step)]
        return [segments[0].document for source, segments in drawn if sources[source] is text]

    assert text_order([code, text], [20, 20]) == text_order([text], [40])[:20]
