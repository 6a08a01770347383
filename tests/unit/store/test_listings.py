"""libyaml's reading of a references file is ruamel's, and a large file does not wait for ruamel."""

import pytest

from moeval.store import listings
from moeval.util import yamlfile
from moeval.util.errors import BadInput
from unit.store.keys import key, record, store_with
from unit.store.test_rows import TENSORRT_STYLE

SCALARS = (
    "no, on, y, True, ~, null, 010, 0o10, 0x1F, 1_000, 1e3, 1.5e-3, .5, 5., 1:30, 2026-12-25, '7', \"a\\tb\", 4de3"
)
ORDINARY = [
    TENSORRT_STYLE,
    f"m:\n  - all: [{SCALARS}]\n    empty:\n    text: |\n      a\n\n      b\n",
    "---\na: &rows\n  - &r {x: 1, y: 2}\n  -\n    &s\n    x: 3\n    z: 4\nb: *rows\nc:\n- *s\n- {y: 5, <<: [*r, *s]}\n",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_both_parsers_give_the_same_values_and_lines(text):
    quick, slow = list(listings._Builder(text, "f").listings()), listings._by_ruamel(text, "f")
    assert repr(quick) == repr(sorted(slow, key=lambda listing: listing.line))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("m: [{a: !!int '5'}]", 5),
        ("%YAML 1.1\n---\nm: [{a: no}]", False),
        ("m: [{a: &x.y 5}]", 5),
        ("<<: {m: [{a: 5}]}", 5),
        ("7: []\nm: [{a: .inf}] #\tnote", float("inf")),
    ],
)
def test_rarer_yaml_keeps_its_meaning(text, value):
    assert listings.parse_listings(text, "f").models["m"].rows == [{"a": value}]


@pytest.mark.parametrize("value", ["2026-13-01", "+_", "*nowhere", "\t5", "[1", "{b: 1, b: 2}", "{<<: 5}"])
def test_a_mistake_under_any_model_gets_ruamels_message(value):
    text = f"m: []\nother:\n- a: {value}\n"
    with pytest.raises(BadInput) as expected:
        yamlfile.load_yaml(text, "f")
    with pytest.raises(BadInput) as refused:
        listings.parse_listings(text, "f")
    assert str(refused.value) == str(expected.value)


def test_a_file_over_a_megabyte_is_read_written_and_listed_without_ruamels_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(yamlfile, "load_yaml", lambda *_, **__: pytest.fail("parsed by ruamel"))
    text = "".join(f"org/m{number}:\n  - accuracy: 50  # {'x' * 2000}\n" for number in range(600))
    store = store_with(tmp_path, text)
    record(store, key("org/m300"), [1.0])
    assert store.find(key("org/m300")).row.accuracy == 100
    assert store.locations("task")[-1] == (store.find(key("org/m599")).location, "org/m599")


def test_the_limit_on_values_grows_with_the_file(monkeypatch):
    monkeypatch.setattr(yamlfile, "MAX_VALUES", 10)
    text = f"m: [{'1, ' * 12}]\n"
    with pytest.raises(BadInput, match="over 10 values"):
        listings.parse_listings(text, "f")
    assert listings.parse_listings(text + "#" * 2**20, "f").models["m"].rows == [1] * 12
