"""Builds the report's tables about the data: dropped documents, packing and tokenizers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mixlab.planning.plan import Plan
from mixlab.report.table import Table
from mixlab.settings import format_count
from mixlab.steps.step import Node

Uses = dict[tuple[str, Node], list[str]]
"""The arms that use a step, by source and step."""


def _format_arms(names: list[str], plan: Plan) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return "all" if len(names) == len(plan.study.arms) else "; ".join(names[:4]) + more


def _finished_steps(uses: Uses, plan: Plan) -> Iterator[tuple[str, Node, dict[str, Any], str]]:
    """Yield the source, node, facts and arms of each step that has an artifact."""
    for (source, node), arms in sorted(uses.items(), key=lambda item: item[0][0]):
        if node.key in plan.artifacts:
            yield source, node, plan.artifacts[node.key].facts, _format_arms(arms, plan)


def _document_rows(uses: Uses, plan: Plan) -> Iterator[list[str]]:
    for source, node, kept, arms in _finished_steps(uses, plan):
        read = plan.artifacts[node.inputs.get("documents", node).key].facts
        dropped = read["skipped"] | kept["skipped"]
        found = read["documents"] + read["held_out_documents"] + sum(read["skipped"].values())
        redacted = (
            f"{count:,} {kind} redacted" for kind, count in kept.get("redacted", {}).items()
        )
        yield [
            source,
            arms,
            f"{found:,}",
            f"{read['held_out_documents']:,}",
            ", ".join([*(f"{count:,} {why}" for why, count in dropped.items()), *redacted])
            or "none",
            f"{kept['documents']:,}",
            f"{format_count(kept['bytes'])} of {format_count(read['bytes'])}",
        ]


def _packing_rows(uses: Uses, plan: Plan) -> Iterator[list[str]]:
    for source, node, packed, arms in _finished_steps(uses, plan):
        tokens = plan.artifacts[node.inputs["tokens"].key].facts
        yield [
            source,
            arms,
            ", ".join(tokens["applied"]) or "none",
            f"{packed['packer']['kind']}, {node.step.model_dump()['context']:,}",
            format_count(tokens["tokens"]),
            f"{packed['padding'] / (tokens['tokens'] + packed['padding']):.2%}",
            f"{packed['documents_cut']:,} of {tokens['documents']:,}",
        ]


def data_tables(plan: Plan) -> list[Table]:
    cleaned: Uses = defaultdict(list)
    packed: Uses = defaultdict(list)
    tokenized: Uses = defaultdict(list)
    rates: dict[tuple[str, Node], float] = {}
    for run in plan.runs:
        for phase in run.phases.values():
            for source, chain in phase.chains.items():
                cleaned[source, chain.cleaned].append(run.arm.name)
                packed[source, chain.rows].append(run.arm.name)
        for node in run.evals.values():
            scored = node.inputs.get("documents")
            for source, documents in run.documents.items():
                if scored and scored.own_key == documents.key and node.key in plan.artifacts:
                    facts, use = plan.artifacts[node.key].facts, (source, node.inputs["tokenizer"])
                    tokenized[use].append(run.arm.name)
                    rates.setdefault(use, facts["bytes"] / facts["tokens"])
    return [
        Table(
            "Documents",
            "From the files to training. Each dropped document is listed with its reason in its "
            "step's dropped-*.parquet, which mixlab lineage finds.",
            ["Source", "Arms", ">Found", ">Held out", "Dropped", ">For training", ">Bytes kept"],
            list(_document_rows(cleaned, plan)),
        ),
        Table(
            "Packing",
            "Over one epoch. Padding does not count towards a budget or a share.",
            [
                "Source",
                "Arms",
                "Transforms",
                "Packer, context",
                ">Tokens",
                ">Padding",
                ">Documents cut",
            ],
            list(_packing_rows(packed, plan)),
        ),
        Table(
            "Tokenizers",
            "On the held-out text that was scored, which is the same for every tokenizer.",
            ["Source", "Arms", "Tokenizer", ">Bytes per token"],
            [
                [source, arms, facts["tokenizer"]["kind"], f"{rates[source, node]:.2f}"]
                for source, node, facts, arms in _finished_steps(tokenized, plan)
            ],
        ),
    ]
