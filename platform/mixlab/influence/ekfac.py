"""EK-FAC's curvature, and queries against which a document's gradient gives its influence.

    score(query, document) = g_query . (G + damping)^-1 g_document

After Grosse et al. (arXiv 2308.03296). G has a block for each of the FFN's matrices.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mixlab.data.rows import Segment
from mixlab.influence.gradients import GRADIENT_ENTRIES, PerSampleGradients, per_sample_gradients
from mixlab.model.decoder import Decoder


class Curvature(NamedTuple):
    """Of one matrix: the eigenvectors on both its sides, and the mean square along their pairs."""

    outputs: Tensor
    inputs: Tensor
    squares: Tensor

    def solve(self, gradients: Tensor, damping: float) -> Tensor:
        turned = self.outputs.T @ gradients @ self.inputs
        damped = (self.squares + damping * self.squares.mean()).clamp(min=1e-30)
        return self.outputs @ (turned / damped) @ self.inputs.T


class QueryGradients(NamedTuple):
    """Of one matrix: each query's solved gradient, as [queries, outputs, rank] times [queries,
    rank, inputs]."""

    left: Tensor
    right: Tensor


def fit(passes: Callable[[], Iterable[PerSampleGradients]]) -> dict[str, Curvature]:
    """Goes twice through texts whose targets are sampled from the model."""
    sums: dict[str, list[Tensor]] = {}
    for each in passes():
        for name, (inputs, slopes) in each.matrices.items():
            counts = slopes.any(-1)  # padding does not
            moments = [(side.T @ side).double() for side in (slopes[counts], inputs[counts])]
            sums[name] = [*map(torch.add, sums[name], moments)] if name in sums else moments
    found, count = {}, 0
    for name in list(sums):
        outputs, inputs = (torch.linalg.eigh(side).eigenvectors.float() for side in sums.pop(name))
        found[name] = Curvature(outputs, inputs, inputs.new_zeros(len(outputs), len(inputs)))
    for each in passes():
        count += len(each.places)
        for name, (outputs, inputs, squares) in found.items():
            squares += (outputs.T @ each.matrices[name].gradients @ inputs).square().sum(0)
    return {name: each._replace(squares=each.squares / count) for name, each in found.items()}


def _low_rank(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """By a randomised SVD, which is exact if the rank leaves nothing out."""
    draw = torch.Generator().manual_seed(0)
    width = min(rank + 8, *matrix.shape)
    basis = torch.linalg.qr(
        matrix @ torch.randn(matrix.shape[1], width, generator=draw).to(matrix)
    ).Q
    for _ in range(2):
        basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    left, sizes, right = torch.linalg.svd(basis.T @ matrix, full_matrices=False)
    return basis @ left[:, :rank] * sizes[:rank], right[:rank]


def precondition_queries(
    model: Decoder,
    pieces: Sequence[Segment],
    eos: int,
    curvatures: Mapping[str, Curvature] | None,
    damping: float,
    rank: int,
) -> tuple[dict[str, QueryGradients], Tensor]:
    """With each completion's nats. Without curvatures, scores are plain dot products."""
    found: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
    nats = torch.zeros(len(pieces))
    for each in per_sample_gradients(model, pieces, eos):
        nats[each.places] = each.nats.cpu()
        for name, signals in each.matrices.items():
            solved = (
                curvatures[name].solve(signals.gradients, damping)
                if curvatures
                else signals.gradients
            )
            for place, matrix in zip(each.places, solved, strict=True):
                found.setdefault(name, {})[place] = _low_rank(matrix, rank)
    stacked = {
        name: QueryGradients(*(torch.stack([own[n][side] for n in sorted(own)]) for side in (0, 1)))
        for name, own in found.items()
    }
    return stacked, nats


def influences(
    model: Decoder, pieces: Sequence[Segment], eos: int, queries: Mapping[str, QueryGradients]
) -> Tensor:
    """[pieces, queries]. Positive means that more of the piece makes the completion likelier."""
    scores = torch.zeros(len(pieces), len(next(iter(queries.values())).left), dtype=torch.float64)
    for each in per_sample_gradients(model, pieces, eos):
        for name, (left, right) in queries.items():
            gradients = each.matrices[name].gradients.flatten(1)
            step = max(1, GRADIENT_ENTRIES // gradients.shape[1])
            whole = (a @ b for a, b in zip(left.split(step), right.split(step), strict=True))
            scores[each.places] += torch.cat([gradients @ w.flatten(1).T for w in whole], 1).cpu()
    return scores


def token_influences(
    model: Decoder, piece: Segment, eos: int, queries: Mapping[str, QueryGradients], query: int
) -> list[float]:
    """The piece's score by the place at which each token is predicted, without gists and sinks."""
    (each,), scores = per_sample_gradients(model, [piece], eos), []
    for name, (left, right) in queries.items():
        inputs, slopes = (side[0, each.added :] for side in each.matrices[name])
        scores.append(((slopes @ left[query]) * (inputs @ right[query].T)).sum(-1))
    return torch.stack(scores).sum(0).tolist()
