"""The short convolution, in training and with a cache."""

import numpy as np
import pytest
import torch

from mixlab.inference.cache import KVCache
from mixlab.inference.compression import entry_bytes
from mixlab.inference.forward import forward_cached
from mixlab.inference.prefill import Prompt, prefill
from mixlab.kernels.convolution import short_conv
from mixlab.model.policies import POLICIES
from tests.examples import lively_model, offsets_of, small_layouts
from tests.inference.test_decoding import LAYOUTS, TOKENS

STATE_BYTES = 2 * 2 * 3 * 32 * 4  # layers, convolutions, tokens, width, fp32


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def states(model, tokens):
    tokens = np.atleast_2d(tokens)
    return model.hidden_states(
        model.prepare(tokens, offsets_of(*[[tokens.shape[1]]] * len(tokens)))
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rows", [([1], [1]), ([2], [1, 1]), ([5, 1, 2, 4], [9, -3])])
def test_output_and_gradients_follow_the_definition(rows, compiled):
    offsets, draw = offsets_of(*rows), torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(*shape, generator=draw, dtype=torch.float64, requires_grad=True)
        for shape in ((*offsets.shape, 5), (5, 3))
    )
    expected = x + 0 * weight.sum()
    for (row, token), offset in np.ndenumerate(offsets):
        for lag in range(1, min(3, offset) + 1):
            expected[row, token] += weight[:, lag - 1] * x[row, token - lag]
    torch.compiler.reset()
    apply = torch.compile(short_conv, backend="eager", fullgraph=True) if compiled else short_conv
    found = apply(x, weight, torch.tensor(offsets > 0)[..., None])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (found, expected))
    )


def test_a_zero_convolution_gives_the_plain_logits():
    plain, model, tokens = lively_model(), lively_model(convolution=True), torch.tensor(TOKENS)
    assert not torch.allclose(model.logits(tokens), plain.logits(tokens), atol=0.1)
    for name, weight in model.named_parameters():
        if name.endswith("_conv"):
            weight.detach().zero_()
    assert torch.equal(model.logits(tokens), plain.logits(tokens))


@pytest.mark.parametrize("layout", small_layouts(), ids=lambda layout: layout.kind)
def test_packed_documents_equal_the_same_ones_alone(layout):
    model, lengths = lively_model(layout, convolution=True), [2, 13, 1, 14]
    tokens = torch.tensor(TOKENS[:1, :32])
    alone = [model.logits(part) for part in tokens[:, :30].split(lengths, dim=1)]
    close(model.logits(tokens, offsets_of([*lengths, -2]))[:, :30], torch.cat(alone, dim=1))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@torch.inference_mode()
def test_one_pass_chunks_steps_and_drafts_agree(layout):
    model = lively_model(layout, convolution=True)
    expected, cache = states(model, TOKENS), KVCache.new(model, 128, 3)
    turns = [(1, 0, 40), (2, 9, 0), *[(1, 1, 1)] * 6, (7, 0, 2), (1, 1, 1), (0, 5, 4), (3, 3, 3)]
    for turn, counts in enumerate(turns):
        at, wrong = cache.lengths, [7] * 5 * (turn % 2)
        rows = [TOKENS[n, at[n] : at[n] + counts[n]].tolist() + wrong for n in range(3)]
        if wrong:
            cache.start_draft()
        found = forward_cached(model, cache, rows, chunk=4 if wrong else 64)
        if wrong:
            cache.truncate(at + counts)
        for n, count in enumerate(counts):
            close(found[n, :count], expected[n, at[n] : at[n] + count])
        cache = KVCache.stack(cache.unstack(), 64)
    cache.keep_rows([2])
    (at,) = cache.lengths
    close(forward_cached(model, cache, [[TOKENS[2, at]]])[0, 0], expected[2, at])


@pytest.mark.parametrize("question", ["seen", "hidden"])
@torch.inference_mode()
def test_a_policy_keeps_the_state_and_counts_it_in_its_budget(question):
    model, ids = lively_model(convolution=True), TOKENS[0, :60].tolist()

    def read(**budget):
        policy = POLICIES.parse({"kind": "snapkv", "window": 4, "question": question, **budget})
        return next(prefill(model, [Prompt(ids, 55)], 8, policy))[1]

    cache, state = read(entries=100)
    close(state, states(model, ids)[0, -1])
    assert cache.nbytes() == 60 * entry_bytes(model) + STATE_BYTES
    budget = 20 * entry_bytes(model) + STATE_BYTES
    assert read(bytes=budget).cache.nbytes() == budget
