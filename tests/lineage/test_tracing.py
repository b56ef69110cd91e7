import pytest

from mixlab import InputError
from mixlab.lineage.provenance import trace_lineage
from tests.commands import command
from tests.examples import recorded, write_jsonl, write_study


def test_a_source_leads_to_all_that_used_it_in_any_of_its_states(tmp_path, backend):
    first = recorded(write_study(tmp_path, name="first", seeds=2))
    write_jsonl(tmp_path / "code.jsonl", (f"y = {n}\n" * 50 for n in range(100)))
    second = recorded(write_study(tmp_path, name="second"))
    only_text = {
        "sources": {"text": "text.jsonl"},
        "mixture": {"shares": {"text": 1}, "tokens": 256},
    }
    recorded(write_study(tmp_path, name="third", **only_text))

    uses = trace_lineage(str(tmp_path / "code.jsonl"))["used_by"]
    assert [study["name"] for study in uses["studies"]] == ["first", "second"]
    assert [run["id"] for run in uses["runs"]] == [run.id for run in first.runs + second.runs]
    assert (
        sorted(step["kind"] for step in uses["steps"])
        == ["bpb"] * 6 + ["pack"] * 2 + ["text_leaks"] * 2 + ["tokenize"] * 2 + ["train"] * 3
    )
    assert len(trace_lineage(second.runs[0].documents["code"].key)["used_by"]["runs"]) == 1
    assert "Used by 16 steps and 4 runs" in command("lineage", "text.jsonl", cwd=tmp_path)[0]

    back = trace_lineage(first.runs[0].evals["bpb/code"].key)["steps"]
    sources = {address for step in back for address in step["sources"]}
    assert sources == {str(tmp_path / name) for name in ("code.jsonl", "text.jsonl")}
    (trained,) = (step for step in back if step["kind"] == "train")
    assert trained["artifact"]["facts"]["checkpoint"] == "checkpoints/step-000016"
    with pytest.raises(InputError, match="path of a source"):
        trace_lineage("never used.jsonl")
