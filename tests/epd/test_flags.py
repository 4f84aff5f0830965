import argparse
import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd import flags
from epd.commands import COMMANDS, TITLES
from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError


@dataclass(frozen=True)
class Example:
    model: Annotated[str, "A name."] = "default"
    max_items: Annotated[int | None, "Up to 100%."] = None
    share: Annotated[float, "A fraction."] = 0.5
    mode: Annotated[Literal["fast", "exact"], "A choice."] = "fast"
    reuse: Annotated[bool, "A switch."] = True
    peer: Annotated[tuple[str, ...], "Repeats."] = ()
    secret: Annotated[str | None, "Hidden."] = field(default=None, repr=False)


def read(arguments, environment):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, "example", Example)
    return flags.read(Example, parser.parse_args(arguments), environment)


def test_flags_and_variables_spell_the_same_settings():
    expected = Example("name", 3, 0.25, "exact", False, ("a", "b"))
    arguments = ["name", "--max-items", "3", "--share=.25", "--mode=exact", "--no-reuse", "--peer=a", "--peer=b"]
    variables = {"MODEL": "name", "MAX_ITEMS": "3", "SHARE": ".25", "MODE": "exact", "REUSE": "False", "PEER": "a, b"}
    assert read(arguments, {}) == expected
    assert read([], {f"EPD_{name}": text for name, text in variables.items()}) == expected


def test_a_flag_beats_its_variable():
    variables = {"EPD_MAX_ITEMS": "many", "EPD_REUSE": "0", "EPD_PEER": "a,b"}
    assert read(["--max-items=0", "--reuse", "--peer=c"], variables) == Example(max_items=0, peer=("c",))


def test_an_empty_variable_is_unset():
    assert read([], {"EPD_MODEL": "", "EPD_MAX_ITEMS": ""}) == Example()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("MAX_ITEMS", "a whole number"), ("SHARE", "a number"), ("MODE", "one of fast, exact"), ("REUSE", "true or")],
)
def test_a_bad_variable_is_named(name, expected):
    with pytest.raises(SetupError, match=f"EPD_{name}=x .* must be {expected}"):
        read([], {f"EPD_{name}": "x"})


words = st.text("ab-=, {}", min_size=1).filter(lambda text: text != "--")  # argparse drops a lone "--"


@given(
    st.builds(
        Example,
        words,
        st.none() | st.integers(),
        st.floats(allow_nan=False),
        st.sampled_from(["fast", "exact"]),
        st.booleans(),
        st.lists(words).map(tuple),
        st.none() | words,
    )
)
def test_a_child_reads_what_its_parent_wrote(options):
    assert read(*flags.write([options])) == options


def test_secrets_stay_off_the_command_line():
    assert flags.write([Example(secret="hush")]) == ([], {"EPD_SECRET": "hush"})
    keys = [f for options_class in TITLES for f in dataclasses.fields(options_class) if f.name.endswith("_key")]
    assert keys
    assert [key.name for key in keys if key.repr] == []


def test_every_setting_has_a_flag_of_its_own():
    assert {options_class for command in COMMANDS.values() for options_class in command.options} == set(TITLES)
    names = Counter(f.name for options_class in TITLES for f in dataclasses.fields(options_class))
    # A client has the server's variables for the first two, both kinds of worker have the next, and
    # `epd inspect` has the engine's layout. The API drains as the workers do.
    shared = {"served_model_name", "api_key", "bind", "metrics_port", "drain_timeout", "transport", "payload_port"}
    shared |= {f.name for f in dataclasses.fields(ParallelLayout)}
    assert {name: count for name, count in names.items() if count > 1} == dict.fromkeys(shared, 2) | {
        "drain_timeout": 3
    }
    for command in COMMANDS.values():
        own = [f.name for options_class in command.options for f in dataclasses.fields(options_class)]
        assert len(own) == len(set(own))
