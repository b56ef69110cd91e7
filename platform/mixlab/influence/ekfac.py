"""Influence functions with EK-FAC: fit the curvature, precondition queries, and score documents.

    score(query, document) = g_query . (G + damping)^-1 g_document

This follows Grosse et al. (arXiv 2308.03296). G has one diagonal block for each FFN matrix.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mixlab.data.rows import Segment
from mixlab.influence.gradients import GRADIENT_ENTRIES, PerSampleGradients, per_sample_gradients
from mixlab.model.decoder import Decoder


class Curvature(NamedTuple):
    """EK-FAC's approximation of one matrix's Fisher information.

    `outputs` and `inputs` are the eigenvectors of the two Kronecker factors. `squares` has the
    corrected eigenvalues, which are the mean squared gradients in that basis.
    """

    outputs: Tensor
    inputs: Tensor
    squares: Tensor

    def solve(self, gradients: Tensor, damping: float) -> Tensor:
        """Multiply gradients by the inverse of the damped curvature."""
        rotated = self.outputs.T @ gradients @ self.inputs
        damped = (self.squares + damping * self.squares.mean()).clamp(min=1e-30)
        return self.outputs @ (rotated / damped) @ self.inputs.T


class QueryGradients(NamedTuple):
    """The queries' preconditioned gradients for one matrix, in low-rank form.

    left: [queries, outputs, rank]; right: [queries, rank, inputs]
    """

    left: Tensor
    right: Tensor


def fit(passes: Callable[[], Iterable[PerSampleGradients]]) -> dict[str, Curvature]:
    """Fit each matrix's curvature in two passes, over texts with targets sampled from the model."""
    sums: dict[str, list[Tensor]] = {}
    for each in passes():
        for name, (inputs, output_grads) in each.matrices.items():
            counts = output_grads.any(-1)  # Padding has no gradient, and is left out.
            moments = [(side.T @ side).double() for side in (output_grads[counts], inputs[counts])]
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
    """Factor a matrix by a randomised SVD, which is exact if `rank` is at least its rank."""
    generator = torch.Generator().manual_seed(0)
    width = min(rank + 8, *matrix.shape)
    basis = torch.linalg.qr(
        matrix @ torch.randn(matrix.shape[1], width, generator=generator).to(matrix)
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
    """Return the queries' preconditioned gradients, and each completion's loss in nats.

    Without curvatures the gradients are left as they are, so that scores are plain dot products.
    """
    found: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
    nats = torch.zeros(len(pieces))
    for each in per_sample_gradients(model, pieces, eos):
        nats[each.places] = each.nats.cpu()
        for name, layer in each.matrices.items():
            solved = (
                curvatures[name].solve(layer.gradients, damping) if curvatures else layer.gradients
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
    """Return scores as [pieces, queries]. A positive one makes the completion more likely."""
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
    """Return a piece's influence on one query by predicted token, without gists and sinks."""
    (each,), scores = per_sample_gradients(model, [piece], eos), []
    for name, (left, right) in queries.items():
        inputs, output_grads = (side[0, each.added :] for side in each.matrices[name])
        scores.append(((output_grads @ left[query]) * (inputs @ right[query].T)).sum(-1))
    return torch.stack(scores).sum(0).tolist()
