import pytest
import typer

from mixlab.cli.main import app
from tests.commands import command


def test_no_command_drops_a_repeated_option():
    refused = 0
    for name, each in typer.main.get_command(app).commands.items():
        for option in each.params:
            flag = option.opts[0]
            if not flag.startswith("-") or option.multiple:
                continue
            twice = [flag, "1", f"{flag}=2"]
            if option.is_flag:
                twice = [flag, *option.secondary_opts]
            if twice[1:]:  # with --help, a command that let it through would still do nothing
                assert "is given 2 times" in command(name, *twice, "--help", status=2)[1], flag
                refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    "arguments",
    [
        ("compare", "t.csv", "--chance", "acc=0.25", "--chance", "acc=0.5"),
        ("suggest", "s", "--metric", "loss", "--available", "a=1", "--available", "a=2"),
        ("data", "x", "--set", "field=a", "--set", "field=b"),
        ("data", "x", "--field", "a", "--set", "field=b"),
    ],
)
def test_a_key_takes_one_value(arguments):
    assert "twice" in command(*arguments, status=2)[1]


def test_a_switch_may_be_repeated_and_a_value_may_look_like_an_option(tmp_path):
    (tmp_path / "t.csv").write_text("arm,seed,loss\n--baseline,0,1\nb,0,2\n")
    output, _ = command(
        "compare", tmp_path / "t.csv", "--json", "--json", "--baseline", "--baseline"
    )
    assert '"baseline": "--baseline"' in output
