"""transformers' Llama in the shape of a mixlab model, and its training step with fused AdamW."""

from collections.abc import Callable
from typing import Any

import torch

from mixlab.data.batches import PackedSequence
from mixlab.data.rows import fill_rows
from mixlab.model.architecture import Architecture

Step = Callable[[list[PackedSequence], float], None]
"""Trains on one batch, at a learning rate."""


def llama_peer(model: Architecture) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.width,
        intermediate_size=model.ffn,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        max_position_embeddings=model.context,
        rms_norm_eps=model.norm_eps,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return transformers.LlamaForCausalLM(config).train()


def llama_step(peer: Any, eos: int, micro_batch: int, compiled: bool = False) -> Step:
    forward = torch.compile(peer, dynamic=False) if compiled else peer
    matrices = [weight for weight in peer.model.layers.parameters() if weight.ndim > 1]
    others = [weight for weight in peer.parameters() if weight not in set(matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def step(batch: list[PackedSequence], lr: float) -> None:
        rows = fill_rows([row.segments for row in batch], peer.config.max_position_embeddings, eos)
        packed = any(len(row.segments) > 1 for row in batch)
        parts = (torch.from_numpy(array).split(micro_batch) for array in rows)
        for tokens, targets, offsets in zip(*parts, strict=True):
            # Positions that restart are how transformers is told to mask between documents.
            given = {"position_ids": offsets} if packed else {}
            labels = targets.where(targets >= 0, -100)
            loss = forward(input_ids=tokens, labels=labels, shift_labels=labels, **given).loss
            (loss * len(tokens) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    return step
