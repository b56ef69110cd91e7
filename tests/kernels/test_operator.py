"""`span_attention` in compiled code, and the tables that are built ahead of it."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from mixlab.kernels import Spans, choice, span_attention
from mixlab.kernels.attention import prepare_attention
from mixlab.kernels.choice import BACKENDS, BackendChoice, Heads
from mixlab.kernels.examples import EXAMPLES
from mixlab.kernels.reference import reference_attention
from tests.examples import CPU, lively_model, offsets_of
from tests.kernels.cases import assert_matches_reference, random_ranges

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else CPU
DTYPE, ATOL = (torch.bfloat16, 4e-2) if GPU else (torch.float32, 1e-5)
HEADS = Heads(DEVICE, DTYPE, 2, 1, 16)
matches = partial(assert_matches_reference, heads=(2, 1), device=DEVICE, dtype=DTYPE, atol=ATOL)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


@pytest.fixture(params=BACKENDS)
def kernel(request, fresh_choices):
    """Each backend in turn as the choice of `auto`."""
    if not GPU and request.param in ("flash", "flex"):
        request.getfixturevalue(f"{request.param}_on_cpu")
    fresh_choices["auto", HEADS] = BackendChoice(request.param, {}, {})
    return request.param


def compiled(function):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(
        lambda *inputs: function(*inputs), fullgraph=True, backend=counter
    ), counter


def test_other_spans_of_the_same_shape_compile_nothing(kernel):
    attend, counter = compiled(span_attention)
    for case in ("packed", "causal", "window"):
        matches(attend, EXAMPLES[case](40))
    assert counter.frame_count == 1


@pytest.mark.parametrize("parts", [{}, {"convolution": True, "activation": "relu2"}], ids=str)
def test_a_whole_block_is_one_graph_for_every_batch(parts):
    model = lively_model({"kind": "gist", "window": 4}, heads=2, kv_heads=1, layers=2, **parts)
    tokens, batches = torch.arange(30)[None], [offsets_of([19, 11]), offsets_of([3, 20, -7])]

    def gradients(offsets):
        logits = model.logits(tokens, offsets)
        return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])

    expected, counter = [*map(gradients, batches)], CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.compile(fullgraph=True, backend=counter)
    torch.testing.assert_close([*map(gradients, batches)], expected, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize("kernel", ["triton", "flex", "tiled"], indirect=True)
def test_fewer_queries_than_keys_in_compiled_code(kernel):
    attend, counter = compiled(span_attention)
    matches(attend, EXAMPLES["shard"](60), 60)
    matches(attend, random_ranges(0, 2, 30, 60), 60)
    assert counter.frame_count == 1


@pytest.mark.parametrize("checkpointing", ["inside", "outside"])
def test_compiled_code_under_activation_checkpointing(checkpointing):
    recompute = partial(checkpoint, use_reentrant=False)
    if checkpointing == "inside":
        attend, counter = compiled(lambda *inputs: recompute(span_attention, *inputs))
    else:
        inner, counter = compiled(span_attention)
        attend = partial(recompute, inner)
    for seed in range(2):
        assert_matches_reference(attend, random_ranges(seed, 2, 30, 30))
    assert counter.frame_count == 1


def test_lengths_may_be_left_open():
    counter = CompileCounterWithBackend("aot_eager")
    attend = torch.compile(span_attention, fullgraph=True, dynamic=True, backend=counter)
    for length in (30, 41):
        assert_matches_reference(attend, random_ranges(0, 2, length, length))
    assert counter.frame_count == 1


def test_the_operators_keep_to_what_they_tell_the_compiler(kernel):
    q, k, v = (torch.randn(2, n, 20, 16, device=DEVICE, dtype=DTYPE) for n in (2, 1, 1))
    ranges, operators = Spans(EXAMPLES["packed"](20)).tensor, torch.ops.mixlab
    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    check(operators.span_attention, (q, k, v, ranges, "auto"))
    out, lse = operators.span_attention(q, k, v, ranges, "auto")
    check(operators.span_attention_backward, (q, q, k, v, ranges, out, lse, "auto"))


def test_a_kernel_can_be_checked_on_its_first_use_inside_compiled_code(fresh_choices, monkeypatch):
    monkeypatch.setattr(choice, "CHECKED_LENGTH", 12)
    matches(compiled(partial(span_attention, kernel="triton"))[0], EXAMPLES["gist"](12))
    assert list(fresh_choices["triton", HEADS].seconds) == ["triton"]


def test_a_pretend_gpu_gets_shapes_without_choosing_a_kernel(fresh_choices):
    spans = Spans(EXAMPLES["shard"](60))
    with FakeTensorMode(allow_non_fake_inputs=True):
        q, k = (torch.empty(2, n, length, 16, device="cuda:0") for n, length in ((4, 30), (2, 60)))
        out = span_attention(q, k, k, spans)
    assert (out.shape, out.device, fresh_choices) == (q.shape, q.device, {})


def test_compiled_code_refuses_a_range_past_the_last_key():
    q, k = torch.zeros(2, 1, 30, 8), torch.zeros(2, 1, 59, 8)
    with pytest.raises(ValueError, match="ends at key 60, but there are 59"):
        compiled(span_attention)[0](q, k, k, Spans(EXAMPLES["shard"](60)))


def test_tables_live_until_a_compiled_backward_pass_and_no_longer():
    x, spans = torch.randn(2, 1, 30, 8, requires_grad=True), Spans(random_ranges(0, 2, 30, 30))
    attend = compiled(span_attention)[0]
    attend(x, x, x, copy.deepcopy(spans))
    expected = torch.autograd.grad(reference_attention(x, x, x, spans).sum(), x)
    out, kept = attend(x, x, x, spans), weakref.ref(Spans.from_tensor(spans.tensor))
    del spans
    gc.collect()
    assert len(kept()._tilings) == 1
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)
    assert kept() is None


def test_a_copy_of_the_tensor_gives_equal_spans():
    spans = Spans(random_ranges(0, 2, 30, 30))
    assert (Spans.from_tensor(spans.tensor.clone()).ranges == spans.ranges).all()


def test_a_step_builds_no_table_that_another_thread_prepared(kernel):
    spans = Spans(EXAMPLES["packed"](40))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(prepare_attention, spans, HEADS, 40).result() == kernel
    prepared = dict(spans._tilings)
    q, k = (torch.randn(2, n, 40, 16, device=DEVICE, dtype=DTYPE) for n in (2, 1))
    for attend in (span_attention, compiled(span_attention)[0]):
        attend(q.requires_grad_(), k, k, spans).sum().backward()
    assert prepared
    assert spans._tilings.keys() == prepared.keys()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_on_a_gpu_prepared_attention_never_waits_for_the_device(kernel):
    q, k = (torch.randn(2, n, 300, 16, device=DEVICE, dtype=DTYPE) for n in (2, 1))
    try:
        for mode in ("default", "error"):  # the first round compiles and tunes
            prepare_attention(spans := Spans(EXAMPLES["packed"](300)), HEADS, 300)
            torch.cuda.set_sync_debug_mode(mode)
            [gradient] = torch.autograd.grad(span_attention(q.requires_grad_(), k, k, spans), q, q)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all()


@pytest.mark.long
def test_inductor_keeps_to_the_operators_layouts():
    def block(q, k, v, spans):
        return span_attention(q * 2 / 2, k, v + 0, spans) * 1

    attend = torch.compile(block, fullgraph=True)
    for case in ("packed", "window"):
        matches(attend, EXAMPLES[case](200))
