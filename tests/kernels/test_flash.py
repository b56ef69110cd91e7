"""On a GPU these run PyTorch's flash operator. Elsewhere dense attention stands in for it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixlab import MixlabError
from mixlab.kernels import Spans, span_attention
from mixlab.kernels.attention import select_backend
from mixlab.kernels.backends import flash
from mixlab.kernels.choice import BACKENDS, BackendChoice, Heads
from mixlab.kernels.examples import EXAMPLES
from mixlab.kernels.reference import dense_mask
from mixlab.kernels.segments import find_segments
from mixlab.model.layouts.full import Full
from mixlab.model.layouts.gist import Gist
from mixlab.model.layouts.window import Window
from tests.examples import CPU, offsets_of
from tests.kernels.cases import assert_matches_reference, random_ranges

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16, "atol": 4e-2}
ROWS = offsets_of([150], [70, 1, 3, 60, -16], [-150], [-2, 100, -1, 47])


def ranges_of(layout, offsets=ROWS):
    return Spans(layout.arrange(offsets).patterns[0].ranges).ranges


def test_documents_and_runs_of_padding_become_segments():
    found = find_segments(ranges_of(Full(), offsets_of([3, 1, 4], [5, -3], [-2, 6])), 8)
    assert found.cumulative.tolist() == [0, 3, 4, 8, 13, 16, 18, 24]
    assert (found.cumulative.dtype, found.longest, found.window) == (np.int32, 6, None)
    assert np.flatnonzero(found.padding).tolist() == [13, 14, 15, 16, 17]


@pytest.mark.parametrize(("window", "expected"), [(2, 2), (5, 5), (6, None), (99, None)])
def test_a_window_counts_only_if_it_hides_a_key(window, expected):
    found = find_segments(ranges_of(Window(window=window), offsets_of([6, 2])), 8)
    assert (found.cumulative.tolist(), found.window, found.padding) == ([0, 6, 8], expected, None)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=7), st.sampled_from([0, 0, 0, 1]))
def test_segments_are_found_only_where_they_give_the_same_mask(counts, lag):
    ends = np.arange(1, len(counts) + 1) - lag * (np.arange(len(counts)) == len(counts) // 2)
    spans = Spans(np.stack([(ends - counts).clip(min=0), ends], axis=-1)[None, :, None])
    if found := find_segments(spans.ranges, len(counts)):
        segment = np.repeat(np.arange(len(found.cumulative) - 1), np.diff(found.cumulative))
        behind = np.arange(len(counts))[:, None] - np.arange(len(counts))
        sees = (segment[:, None] == segment) & (behind >= 0) & (behind < (found.window or 99))
        if found.padding is not None:
            sees[found.padding] = False
        assert (sees == dense_mask(spans, len(counts))[0].numpy()).all()


OTHER_PATTERNS = {
    "gist": (ranges_of(Gist(window=8)), 191),
    "random": (random_ranges(0, 2, 30, 30), 30),
    "fewer queries": (ranges_of(Full())[:, 75:], 150),
    "spare keys": (ranges_of(Full()), 151),
    "two windows": (np.concatenate([ranges_of(Window(window=w)) for w in (4, 8)]), 150),
    "both ways": (np.tile([0, 9], (1, 9, 1, 1)), 9),
}


@pytest.mark.parametrize("case", OTHER_PATTERNS)
def test_other_patterns_are_refused(case):
    ranges, keys = OTHER_PATTERNS[case]
    q, k = (torch.zeros(len(ranges), 1, length, 8) for length in (ranges.shape[1], keys))
    with pytest.raises(ValueError, match="only packed causal rows"):
        BACKENDS["flash"](q, k, k, Spans(ranges))


@pytest.mark.usefixtures("flash_on_cpu")
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)])
@pytest.mark.parametrize("layout", [Full(), Window(window=1), Window(window=20)], ids=str)
def test_packed_rows_with_padding_match_the_reference(layout, heads):
    where = ON_GPU if torch.cuda.is_available() else {}
    for rows in (ROWS, ROWS[:1]):
        assert_matches_reference(BACKENDS["flash"], ranges_of(layout, rows), heads=heads, **where)


@pytest.mark.parametrize("layout", [Full(), Window(window=20)], ids=str)
def test_both_calls_fit_the_operators_own_shape_functions(layout):
    q, k = (torch.empty(4, n, 150, 64, device="meta", dtype=torch.bfloat16) for n in (8, 2))
    spans = Spans(ranges_of(layout))
    out, lse = flash.forward(q, k, k, spans)
    assert (lse.shape, lse.dtype) == (q.shape[:3], torch.float32)
    found = [(x.shape, x.dtype) for x in (out, *flash.backward(out, q, k, k, out, lse, spans))]
    assert found == [(x.shape, x.dtype) for x in (q, q, k, k)]


def test_flash_gets_only_packed_rows_whose_documents_are_not_tiny(fresh_choices):
    heads = Heads(CPU, torch.bfloat16, 2, 1, 16)
    fresh_choices["auto", heads] = BackendChoice("triton", {}, {}, "flash")
    chosen = {case: select_backend(Spans(make(300)), heads, 300) for case, make in EXAMPLES.items()}
    assert [case for case in chosen if chosen[case] == "flash"] == ["causal", "packed", "window"]
    assert select_backend(Spans(ranges_of(Full(), offsets_of([2] * 150))), heads, 300) == "triton"

    fresh_choices["auto", heads] = BackendChoice(
        "flash", {}, {}, "flash", notes=("Triton is missing.",)
    )
    with pytest.raises(MixlabError, match=r"not packed causal rows.*Triton is missing"):
        select_backend(Spans(EXAMPLES["gist"](300)), heads, 300)


def test_flash_is_refused_in_fp32():
    x = torch.zeros(1, 1, 1, 16)
    with pytest.raises(MixlabError, match="takes bf16 or fp16"):
        span_attention(x, x, x, Spans(np.zeros((1, 1, 1, 2), int)), kernel="flash")
