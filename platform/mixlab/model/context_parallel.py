"""Context parallelism for any layout: each rank keeps its queries and fetches their keys.

A row is cut into 2P chunks, and rank p takes chunks p and 2P - 1 - p, which evens out causal
work. In each layer a rank receives exactly the keys and values that its queries see. Under gist
attention those are the gists and two windows. The layout's ranges say which, so a new layout needs
no code here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from mixlab.kernels.transfer import DeviceTables
from mixlab.model.layouts.layout import Arrangement, Ints, Pattern

KEY_MULTIPLE = 128  # Rounding the number of keys lets the allocator reuse its blocks.


def _assign_raw(tokens: int, ranks: int) -> tuple[Ints, Ints, int]:
    """Return each raw token's rank and its index there, and the padded tokens of each rank."""
    size = -(-tokens // (2 * ranks))
    chunk, within = np.divmod(np.arange(tokens), size)
    return np.minimum(chunk, 2 * ranks - 1 - chunk), within + size * (chunk >= ranks), 2 * size


def _assign_added(preferred: Ints, ranks: int, room: int) -> tuple[Ints, Ints]:
    """Return each added token's rank and its index there, for one row.

    A token gets its preferred rank while that has room. The rest, and those that prefer -1, fill
    the places that are left.
    """
    places = np.full(len(preferred), -1)
    for rank in range(ranks):
        chosen = np.flatnonzero(preferred == rank)[:room]
        places[chosen] = rank * room + np.arange(len(chosen))
    free, left = np.setdiff1d(np.arange(ranks * room), places), places < 0
    places[left] = free[: left.sum()]
    return np.divmod(places, max(1, room))


def _keys_seen(ranges: Ints, owners: Ints, ranks: int) -> NDArray[np.bool_]:
    """Return whether any of a rank's queries sees a key, as [ranks, batch, length]."""
    batch, length = owners.shape
    lines = ((owners * batch + np.arange(batch)[:, None]) * (length + 1))[..., None]
    starts, ends = (
        np.bincount((lines + ranges[..., side]).ravel(), minlength=ranks * batch * (length + 1))
        for side in (0, 1)
    )
    seen: NDArray[np.bool_] = (starts - ends).reshape(ranks, batch, -1).cumsum(-1)[..., :-1] > 0
    return seen


class ContextShard:
    """One rank's part of a batch of rows. Every rank of `group` makes its own from the same rows.

    `arrangement` has only this rank's tokens, the added ones first. Its ranges count the keys that
    `exchanges` give, one for each pattern. Its length is the same for every batch and rank.
    """

    def __init__(
        self, whole: Arrangement, group: "distributed.ProcessGroup", device: torch.device
    ) -> None:
        self.group, rank, ranks = group, group.rank(), group.size()
        (batch, length), added = whole.positions.shape, len(whole.added)
        self.whole_added, self.whole_raw = added, length - added
        raw_owners, raw_slots, raw_room = _assign_raw(self.whole_raw, ranks)
        self._room = room = -(-added // ranks)

        # An added token goes with the last raw token that it sees, so a gist stays with its unit.
        ends = (pattern.ranges[:, :added, :, 1].max(-1) for pattern in set(whole.patterns))
        last = np.max([*ends], axis=0) - 1 - added
        preferred = np.where(last >= 0, raw_owners[last.clip(0, self.whole_raw - 1)], -1)
        owners, slots = np.empty((2, batch, length), np.int64)
        owners[:, added:], slots[:, added:] = raw_owners, room + raw_slots
        for row in range(batch):
            owners[row, :added], slots[row, :added] = _assign_added(preferred[row], ranks, room)

        rows, tokens = np.nonzero(owners == rank)
        self._places = np.full((batch, room + raw_room), -1)
        self._places[rows, slots[rows, tokens]] = tokens
        self._tables = DeviceTables([self._places.clip(min=0)], device)
        flat_slots = slots + (room + raw_room) * np.arange(batch)[:, None]

        local: dict[Pattern, tuple[Pattern, KeyExchange]] = {}
        for pattern in set(whole.patterns):
            ranges = np.where(np.diff(pattern.ranges) > 0, pattern.ranges, 0)
            seen = _keys_seen(ranges, owners, ranks)
            before = np.pad(seen[rank].cumsum(-1), ((0, 0), (1, 0)))
            renumbered = before[np.arange(batch)[:, None, None, None], self._take(ranges, 0)]
            exchange = KeyExchange(seen, owners, flat_slots, group, device)
            local[pattern] = Pattern(renumbered, pattern.rope), exchange
        self.exchanges = [local[pattern][1] for pattern in whole.patterns]
        self.arrangement = Arrangement(
            self._take(whole.positions, 0),
            tuple(local[pattern][0] for pattern in whole.patterns),
            whole.added[self._places[:, :room].clip(min=0)],
        )

    def _take(self, whole: Ints, padding: int) -> Ints:
        taken: Ints = whole[np.arange(len(whole))[:, None], self._places]
        taken[self._places < 0] = padding
        return taken

    def take_raw(self, whole: Ints, padding: int) -> Ints:
        """Return this rank's columns of an array of [batch, raw tokens]."""
        shifted = np.pad(whole, ((0, 0), (self.whole_added, 0)))
        return np.ascontiguousarray(self._take(shifted, padding)[:, self._room :])

    @property
    def places(self) -> Tensor:
        """Each local token's index in its whole row, as [batch, local length] on the device."""
        return self._tables.on_device()[0]

    def sum(self, values: Tensor) -> Tensor:
        """Sum values that have no gradient over the ranks, in place."""
        distributed.all_reduce(values, group=self.group)
        return values


class KeyExchange:
    """The keys and values that this rank sends and receives in a layer.

    seen: [ranks, batch, length]; owners: [batch, length], each token's rank; slots: [batch,
    length], each token's index in its rank's flattened batch.
    """

    def __init__(
        self,
        seen: NDArray[np.bool_],
        owners: Ints,
        slots: Ints,
        group: "distributed.ProcessGroup",
        device: torch.device,
    ) -> None:
        self.group, rank = group, group.rank()
        numbers = seen[rank].cumsum(-1)
        self.keys = KEY_MULTIPLE * max(1, -(-int(numbers.max()) // KEY_MULTIPLE))
        """The number of keys in each row, including padding that no query sees."""
        places = numbers - 1 + self.keys * np.arange(len(owners))[:, None]
        sent = [slots[each & (owners == rank)] for each in seen]
        received = [places[seen[rank] & (owners == peer)] for peer in range(len(seen))]
        own = sent[rank], received[rank]
        sent[rank] = received[rank] = np.zeros(0, np.int64)
        self.send_counts, self.receive_counts = [*map(len, sent)], [*map(len, received)]
        self.tables = DeviceTables([*own, np.concatenate(sent), np.concatenate(received)], device)

    def __call__(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Exchange [batch, local length, kv_heads, dim] for [batch, keys, kv_heads, dim]."""
        both = _exchange(torch.stack([k, v], dim=2), self)
        return both[:, :, 0], both[:, :, 1]

    def all_to_all(self, sent: Tensor, sizes: list[int], received_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
        distributed.all_to_all_single(received, sent, received_sizes, sizes, group=self.group)
        return received


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, plan: KeyExchange) -> Tensor:
        ctx.plan, ctx.shape = plan, local.shape
        own_slots, own_places, slots, places = plan.tables.on_device()
        flat, keys = local.flatten(0, 1), local.new_zeros(len(local), plan.keys, *local.shape[2:])
        received = plan.all_to_all(flat[slots], plan.send_counts, plan.receive_counts)
        keys.flatten(0, 1).index_copy_(0, own_places, flat[own_slots])
        keys.flatten(0, 1).index_copy_(0, places, received)
        return keys

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, flat = ctx.plan, grad.flatten(0, 1)
        own_slots, own_places, slots, places = plan.tables.on_device()
        returned = plan.all_to_all(flat[places], plan.receive_counts, plan.send_counts)
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        # One rank at a time: its indices are distinct, so a GPU adds them in a fixed order.
        parts = zip(slots.split(plan.send_counts), returned.split(plan.send_counts), strict=True)
        for at, part in ((own_slots, flat[own_places]), *parts):
            total.flatten(0, 1).index_add_(0, at, part.to(total.dtype))
        return total.to(grad.dtype), None


_exchange: Callable[[Tensor, KeyExchange], Tensor] = _Exchange.apply
