"""Find valid outputs that an earlier release stored under other keys than today's."""

from collections.abc import Mapping, Sequence
from typing import Any

from mixlab.steps.attempt import find_output
from mixlab.steps.data.tokenizer import BuildTokenizer
from mixlab.steps.evals.finetune import FineTune
from mixlab.steps.models.train import Train
from mixlab.steps.step import Node, key_fields, step_key
from mixlab.storage.artifacts import Artifact, ArtifactHandle, ArtifactStore
from mixlab.storage.memo import memoized
from mixlab.storage.ranges import map_reads


def _other_key(node: Node, precision: str) -> str:
    """Return the key that the first format may have used: with fp32 included or bf16 omitted."""
    settings: Any = key_fields(node.step)
    recipe = settings.pop("recipe", {})
    if not recipe.pop("precision", None):
        recipe["precision"] = precision
    inputs = {role: source.key for role, source in node.inputs.items()}
    return step_key(node.step, inputs, settings | ({"recipe": recipe} if recipe else {}))


def _unscreened_key(node: Node, found: Mapping[str, Artifact], store: ArtifactStore) -> str | None:
    """Return the key of a stored tokenizer that was trained without screens, if it can serve."""
    step = node.step_as(BuildTokenizer)
    key = Node(step.model_copy(update={"screens": ()}), node.inputs, "").key
    inputs = {role: found[source.key] for role, source in node.inputs.items()}
    if not find_output(store, step.kind, key, inputs):
        return None
    documents = [ArtifactHandle(store, made) for made in inputs.values()]
    needed = memoized(f"needs screens/{node.key}", lambda: step.needs_screens(documents))
    return None if needed else key


def find_stored_keys(nodes: Sequence[Node], found: Mapping[str, Artifact]) -> dict[str, str]:
    """Return the stored key that each affected step should use, by the key that it has today.

    The first format left `precision: auto` out of a key on any device, and included an explicit
    `fp32`. So its key for an explicit `fp32` is not today's, and today's key for fp32 may hold a
    GPU's bf16 run. Also, a tokenizer that was trained without screens is still valid if they would
    not have changed its sample.
    """
    store = ArtifactStore()

    def look(node: Node) -> str | None:
        step, own = node.step, found.get(node.key)
        if node.stored_key:
            return None
        if isinstance(step, BuildTokenizer) and step.screens and not own:
            return _unscreened_key(node, found, store)
        if not isinstance(step, Train | FineTune) or step.recipe.residual != "fp32":
            return None
        precision = step.recipe.precision
        if own and own.facts["precision"] == precision:
            return None
        theirs = store.read_manifest(step.kind, other := _other_key(node, precision))
        return other if own or (theirs and theirs.facts["precision"] == precision) else None

    nodes = [node for node in nodes if all(each.key in found for each in node.inputs.values())]
    others = zip(nodes, map_reads(look, nodes, remote=store.storage.remote), strict=True)
    return {node.key: other for node, other in others if other}
