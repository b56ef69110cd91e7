"""Span attention in Triton: online softmax over the key blocks that each tile's ranges touch.

Every output has one program that sums it in a fixed order. There are no atomics, so results
repeat; the price is that the backward pass takes the scores twice, for dq and for dk and dv.
Scores are in base 2. Tensors that we allocate are [batch, length, heads, dim], contiguous.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = tl.constexpr(1.4426950408889634)
# Every other integer is a multiple of 16, so one binary serves all lengths and numbers of heads.
ANY_VALUE = ["num_queries", "num_keys", "heads", "group"]


@triton.jit
def _load(
    base: tensor, rows: tensor, stride: tensor, length: tensor, DIM: constexpr, EDGE: constexpr
) -> tensor:
    """Load a block of [rows, DIM]. Only a block on the EDGE can run past the length."""
    pointers = base + rows[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]
    return tl.load(pointers, rows[:, None] < length, 0.0) if EDGE else tl.load(pointers)


@triton.jit
def _store(
    base: tensor, block: tensor, rows: tensor, stride: tensor, length: tensor, DIM: constexpr
) -> None:
    pointers = base + rows[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]
    tl.store(pointers, block.to(base.dtype.element_ty), rows[:, None] < length)


@triton.jit
def _sees(ranges: tensor, queries: tensor, keys: tensor, span: tensor, RANGES: constexpr) -> tensor:
    """Return the mask of a block. One of `queries` and `keys` is a column and the other a row."""
    sees = (keys >= tl.load(ranges + queries)) & (keys < tl.load(ranges + span + queries))
    for index in tl.static_range(1, RANGES):
        start = ranges + 2 * index * span + queries
        sees |= (keys >= tl.load(start)) & (keys < tl.load(start + span))
    return sees


@triton.jit
def _dot(a: tensor, b: tensor, total: tensor | None = None) -> tensor:
    return tl.dot(a, b, total, input_precision="ieee")  # or fp32 would be rounded to TF32


@triton.jit(do_not_specialize=ANY_VALUE)
def forward(
    Q: tensor, K: tensor, V: tensor, Out: tensor, Lse: tensor,
    Ranges: tensor, Bounds: tensor, Blocks: tensor,
    q_batch: tensor, q_head: tensor, q_token: tensor,
    k_batch: tensor, k_head: tensor, k_token: tensor,
    v_batch: tensor, v_head: tensor, v_token: tensor,
    num_queries: tensor, num_keys: tensor, heads: tensor, group: tensor,
    span: tensor, scale: tensor,
    RANGES: constexpr, DIM: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    tiles = tl.num_programs(0)
    tile = tiles - 1 - tl.program_id(0)  # late queries see the most, so they start first
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    K += batch * k_batch + head // group * k_head
    V += batch * v_batch + head // group * v_head
    Ranges += batch * 2 * RANGES * span
    Bounds += 2 * (batch * tiles + tile)
    queries = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q = _load(Q + batch * q_batch + head * q_head, queries, q_token, num_queries, DIM, True)

    top = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite, or a query with no key yet gives NaN
    mass = tl.zeros([BLOCK_Q], tl.float32)
    out = tl.zeros([BLOCK_Q, DIM], tl.float32)
    for edge in tl.static_range(2):
        for index in range(tl.load(Bounds + edge), tl.load(Bounds + edge + 1)):
            keys = tl.load(Blocks + index) * BLOCK_K + tl.arange(0, BLOCK_K)
            k = _load(K, keys, k_token, num_keys, DIM, edge)
            scores = _dot(q, tl.trans(k)) * (scale * LOG2_E)
            if edge:
                sees = _sees(Ranges, queries[:, None], keys[None, :], span, RANGES)
                scores = tl.where(sees, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            v = _load(V, keys, v_token, num_keys, DIM, edge)
            out = _dot(weights.to(v.dtype), v, out * shrink[:, None])
            mass, top = mass * shrink + tl.sum(weights, 1), new_top

    lse = tl.where(mass > 0, top, 0.0)
    mass = tl.where(mass > 0, mass, 1.0)
    tl.store(Lse + (batch * heads + head) * span + queries, lse + tl.log2(mass))
    Out += (batch * num_queries * heads + head) * DIM
    _store(Out, out / mass[:, None], queries, heads * DIM, num_queries, DIM)


@triton.jit(do_not_specialize=ANY_VALUE)
def backward_queries(
    Q: tensor, K: tensor, V: tensor, Out: tensor, DOut: tensor, DQ: tensor,
    Lse: tensor, Delta: tensor, Ranges: tensor, Bounds: tensor, Blocks: tensor,
    q_batch: tensor, q_head: tensor, q_token: tensor,
    k_batch: tensor, k_head: tensor, k_token: tensor,
    v_batch: tensor, v_head: tensor, v_token: tensor,
    num_queries: tensor, num_keys: tensor, heads: tensor, group: tensor,
    span: tensor, scale: tensor,
    RANGES: constexpr, DIM: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """Compute dq, and Delta, each query's sum of out x dout, which `backward_keys` reads."""
    tiles = tl.num_programs(0)
    tile = tiles - 1 - tl.program_id(0)
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    K += batch * k_batch + head // group * k_head
    V += batch * v_batch + head // group * v_head
    Ranges += batch * 2 * RANGES * span
    Bounds += 2 * (batch * tiles + tile)
    queries = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q = _load(Q + batch * q_batch + head * q_head, queries, q_token, num_queries, DIM, True)
    ours, statistics = (batch * num_queries * heads + head) * DIM, (batch * heads + head) * span
    out = _load(Out + ours, queries, heads * DIM, num_queries, DIM, True)
    dout = _load(DOut + ours, queries, heads * DIM, num_queries, DIM, True)
    lse = tl.load(Lse + statistics + queries)
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(Delta + statistics + queries, delta)

    dq = tl.zeros([BLOCK_Q, DIM], tl.float32)
    for edge in tl.static_range(2):
        for index in range(tl.load(Bounds + edge), tl.load(Bounds + edge + 1)):
            keys = tl.load(Blocks + index) * BLOCK_K + tl.arange(0, BLOCK_K)
            k = _load(K, keys, k_token, num_keys, DIM, edge)
            v = _load(V, keys, v_token, num_keys, DIM, edge)
            scores = _dot(q, tl.trans(k)) * (scale * LOG2_E)
            if edge:
                sees = _sees(Ranges, queries[:, None], keys[None, :], span, RANGES)
                scores = tl.where(sees, scores, float("-inf"))
            dscores = tl.exp2(scores - lse[:, None]) * (_dot(dout, tl.trans(v)) - delta[:, None])
            dq = _dot(dscores.to(k.dtype), k, dq)
    _store(DQ + ours, dq * scale, queries, heads * DIM, num_queries, DIM)


@triton.jit(do_not_specialize=ANY_VALUE)
def backward_keys(
    Q: tensor, K: tensor, V: tensor, DOut: tensor, DK: tensor, DV: tensor,
    Lse: tensor, Delta: tensor, Ranges: tensor, Bounds: tensor, Blocks: tensor,
    q_batch: tensor, q_head: tensor, q_token: tensor,
    k_batch: tensor, k_head: tensor, k_token: tensor,
    v_batch: tensor, v_head: tensor, v_token: tensor,
    num_queries: tensor, num_keys: tensor, heads: tensor, group: tensor,
    span: tensor, scale: tensor,
    RANGES: constexpr, DIM: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """Compute dk and dv of one block of keys, over the query blocks of each head in its group."""
    tile = tl.program_id(0)
    kv_head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    Ranges += batch * 2 * RANGES * span
    Bounds += 2 * (batch * tl.num_programs(0) + tile)
    keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
    k = _load(K + batch * k_batch + kv_head * k_head, keys, k_token, num_keys, DIM, True)
    v = _load(V + batch * v_batch + kv_head * v_head, keys, v_token, num_keys, DIM, True)

    dk = tl.zeros([BLOCK_K, DIM], tl.float32)
    dv = tl.zeros([BLOCK_K, DIM], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        its_q = Q + batch * q_batch + head * q_head
        its_dout = DOut + (batch * num_queries * heads + head) * DIM
        statistics = (batch * heads + head) * span
        for edge in tl.static_range(2):
            for index in range(tl.load(Bounds + edge), tl.load(Bounds + edge + 1)):
                queries = tl.load(Blocks + index) * BLOCK_Q + tl.arange(0, BLOCK_Q)
                q = _load(its_q, queries, q_token, num_queries, DIM, edge)
                dout = _load(its_dout, queries, heads * DIM, num_queries, DIM, edge)
                scores = _dot(k, tl.trans(q)) * (scale * LOG2_E)
                if edge:
                    sees = _sees(Ranges, queries[None, :], keys[:, None], span, RANGES)
                    scores = tl.where(sees, scores, float("-inf"))
                weights = tl.exp2(scores - tl.load(Lse + statistics + queries)[None, :])
                dv = _dot(weights.to(dout.dtype), dout, dv)
                delta = tl.load(Delta + statistics + queries)[None, :]
                dscores = weights * (_dot(v, tl.trans(dout)) - delta)
                dk = _dot(dscores.to(q.dtype), q, dk)

    ours, stride = (batch * num_keys * (heads // group) + kv_head) * DIM, heads // group * DIM
    _store(DK + ours, dk * scale, keys, stride, num_keys, DIM)
    _store(DV + ours, dv, keys, stride, num_keys, DIM)
