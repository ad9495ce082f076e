"""Each type's grammar: what it reads, what it refuses, and that every path agrees on both."""

import json
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.vectors import Scaling
from clickscore.errors import BadValue, InputError
from clickscore.schema import Feature, Schema
from clickscore.tables.dtypes import series_of
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import value_hash
from clickscore.values.lists import members
from clickscore.values.scalars import NULL_WORDS, canonical_text, key_text, mapping, number, read_numbers
from clickscore.values.times import from_datetime, time_of
from clickscore_service.features.record_encoder import RecordEncoder, ValueEncoders

MOMENT = from_datetime(datetime(2024, 3, 1, 14, tzinfo=UTC))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("1e+05", "100000"), ("1.2345678E7", "12345678"), ("1.2E7", "12000000"), ("1.000000000000000000e+05", "100000"),
        ("1.0E-5", "1e-05"), (1e-5, "1e-05"), ("1e5", "1e5"), ("12345e67", "12345e67"), ("Zu\u0308rich", "Zürich"),
        ("7103057685633208321.000000000", "7103057685633208321"), ("9007199254740992", "9007199254740992"),
    ],
)  # fmt: skip
def test_an_id_has_one_text_however_it_was_printed(value, text):
    assert canonical_text(value) == key_text(value) == text


@pytest.mark.parametrize(
    "value", [2.0**53, 1e20, "9007199254740994.0", "7.10306E+18", "1.23457E+11", "1.23457e+07", "1.23E+11"]
)
def test_an_id_that_may_have_lost_digits_is_refused(value):
    with pytest.raises(BadValue, match="lost digits"):
        canonical_text(value)
    assert number(value) == float(value)


@pytest.mark.parametrize("word", sorted(NULL_WORDS))
def test_a_null_word_is_missing_in_every_type(word):
    assert canonical_text(word) is number(word) is time_of(word) is None
    assert members(word, "/", None) == [] and members(f"a,{word}", ",", None) == ["a"] and mapping(word) == {}


@pytest.mark.parametrize(
    "text",
    [
        "[12, None, 13]", "{12,13}", "{12,NULL,13}", "(12, 13)", "[12. 13.]", "[12 13]", "[12.\n 13. nan]",
        "[12., 13.]",
        "[np.int64(12), np.int64(13)]", "[np.str_('12'), np.str_('13')]",
        "['12' '13']", '{"12","13"}', "[12|13]",
        "['12' None '13']", "[12 None 13]", "c(12, NA, 13)", "ARRAY[12,13]", "Array(12, 13)", "[12, undefined, 13]",
        "array([12, 13], dtype=int32)", "WrappedArray(12, 13)", 'c("12", "13")', "[1.2e+01 1.3e+01]", "12|13|",
    ],
)  # fmt: skip
def test_a_printed_list_gives_its_members(text):
    assert members(text, "|", None) == members(text, "|", 2) == ["12", "13"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("[Comedy, Children's]", ["Comedy", "Children's"]),
        ("['a, b', \"it's\", 'x\\'\"]']", ["a, b", "it's", "x'\"]"]),
        ('{Drama,"New York"}', ["Drama", "New York"]),
        ("[New York]", ["New York"]),
        ("[new]|[sale]", ["[new]", "[sale]"]),
        ("(not set)", ["(not set)"]),
        ("('a',)", ["a"]),
        ("set()", []),
        ("character(0)", []),
        ("[ True False]", ["true", "false"]),
    ],
)
def test_brackets_and_quotes_inside_members_stay(text, names):
    assert members(text, "|", None) == names


@pytest.mark.parametrize(
    "text",
    [
        "[1 2 ... 9]",
        "['a' ... 'z']",
        "[1, 2, ..., 9]",
        "[1, 2",
        "[[1 2]\n [3 4]]",
        "[[1], [2]]",
        "{'a': 1}",
        '{"a":1}',
        "[('a', 1)]",
    ],
)
def test_what_is_not_one_whole_flat_list_is_refused(text):
    with pytest.raises(BadValue):
        members(text, ",", None)


@given(st.lists(st.text("a1 ,'\"\\[]é", max_size=5) | st.integers(-9, 10**18) | st.none(), max_size=4))
def test_a_list_as_python_prints_it_gives_the_lists_members(values):
    for printed in (repr(values), json.dumps(values), repr(tuple(values))):
        assert members(printed, ",", None) == members(values, ",", None)


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        (24030114, "%y%m%d%H"), ("2024030114", "%Y%m%d%H"), (20240301140000000, "%Y%m%d%H%M%S%f"),
        (45352.583333333336, "excel"), ("01/03/2024 14:00", "%d/%m/%Y %H:%M"), ("2024-03-01T14:00:00Z", "%y%m%d%H"),
        ("2024-03-01 09:00:00.000 America/New_York", None), ("2024-03-01 09:00:00 -0500 EST", None),
        ("2024-03-01T15:00+01:00[Europe/Berlin]", None), (MOMENT // 1000, "epoch_ms"), (20240301140000, "epoch"),
    ],
)  # fmt: skip
def test_a_time_is_read_by_its_format_or_its_zone(value, time_format):
    assert time_of(value, time_format) == MOMENT


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (14102100, "%y%m%d%H"), (20030114, "%y%m%d%H"), (202403011400, "%Y%m%d%H%M"),
        (45352.6, "excel"), (7, "epoch_s"),
        (2099030114, "%Y%m%d%H"), (20240301140000828, "%f"),
        ("2024-03-01 09:00 EST", "format"), ("1_700_000_000", "format"),
        ("2024-03-01 09:00 Mars/Olympus", "format"), ("1.7093E+12", "lost its last digits"),
    ],
)  # fmt: skip
def test_a_time_in_doubt_is_refused_with_the_format_that_would_read_it(value, remedy):
    with pytest.raises(BadValue, match=remedy):
        time_of(value)


def test_a_format_must_give_a_date_and_fit_every_digit():
    with pytest.raises(ValueError, match="not a time format"):
        Feature(type="timestamp", format="YYMMDDHH")
    with pytest.raises(BadValue, match="in the format"):
        time_of(1410211, "%y%m%d%H")


def test_a_clock_with_points_is_not_a_fraction_of_an_hour():
    assert time_of("2024-03-01 14.30") == time_of("01.03.2024 14.30.00") == MOMENT + 1800 * 10**6


@pytest.mark.parametrize("other", ["2,5", "0,125", "1.234.567"])
def test_a_point_among_decimal_commas_is_refused(other):
    with pytest.raises(InputError, match=r"row 3, column 'n': '1.234' could be 1234 or 1.234"):
        read_numbers(Chunk({"n": pl.Series([other, "1.234"])}, "a.csv", np.array([2, 3])), "n")


TEXTS = [
    *sorted(NULL_WORDS), "NA", "-", "", " ", "17", "17.0", "017", "1.7E+09",
    "1e+05", "1e5", "7.1e+18", "TRUE",
    "1,5", "1_0", "inf", "+5",
    "Zu\u0308rich", "Zürich", "{17,true}", "[17 1]", "[1", "20240301", "14102100",
    "1709301600", " 1709301600.5", "45352.5",
    "2024-03-01 14:00:00", "2024-02-30 14:00:00",
    "2024-03-01T23:59:60Z", "2024-03-01T14:59:59.9999999+00:00", "13/03/2024",
]  # fmt: skip
CELLS = st.one_of(
    st.sampled_from(TEXTS), st.none(), st.booleans(), st.integers(-(2**70), 2**70), st.floats(allow_infinity=False),
    st.integers(10**9, 2 * 10**9), st.text("0123456789.eE+- ", max_size=8),
    st.lists(st.sampled_from([17, "true", None])),
)  # fmt: skip
FEATURES = [
    "category",
    "number",
    "list",
    {"type": "list", "keep_nulls": True, "max_length": 2},
    "timestamp",
    *({"type": "timestamp", "format": name} for name in ("epoch", "epoch_ms", "excel")),
]


@given(st.lists(CELLS, min_size=1, max_size=3), st.sampled_from(FEATURES), st.sampled_from([1, 2]))
@settings(max_examples=1200)
def test_a_value_gets_the_same_encoding_or_the_same_refusal_on_every_path(values, feature, format_version):
    assume(format_version > 1 or "keep_nulls" not in feature)
    schema = Schema(entities={"e": {"key": "k"}}, candidate={"e.x": feature}, format_version=format_version)
    known = np.unique(np.array(list(map(value_hash, ["17", "true", "100000", "Zürich", "1e5", "1"])), np.uint64))
    encoder = Encoder(schema, {"e.x": known}, {"e.x": [-1, 0, 2.5, 1e9]})
    coders, field = ValueEncoders(encoder), encoder.fields["e.x"]
    records = RecordEncoder(schema, "e", coders)
    if (
        field.feature.type != "list"
    ):  # a column of mixed types holds a list as its text, which is some other type's value
        values = [None if isinstance(value, list) else value for value in values]

    def attempt(encode, *given):
        try:
            return [[row for row in np.ravel(rows).tolist() if row] for rows in encode(*given)]
        except InputError:
            return "refused"

    def in_bulk(column):
        return next(iter(encoder.encode_chunk(Chunk({"e.x": column}, "a file", np.arange(len(values)))).values()))

    def inline(value):
        coded = coders.features["e.x"](value)
        return np.frombuffer(coded, np.int32) if isinstance(coded, bytes) else coded

    def stored(value):
        problem, single, *lists = records.encode("k", json.dumps({"x": None if value != value else value}).encode())
        if problem:
            raise InputError
        return np.frombuffer(lists[0] if lists else single, np.int32)

    verified = attempt(map, field.encode, values)
    assert attempt(map, inline, values) == attempt(map, stored, values) == verified
    assert attempt(in_bulk, series_of(values)) == attempt(in_bulk, series_of([*values, "a"]).head(-1)) == verified


NUMBERS = st.lists(st.one_of(st.floats(), st.integers(-9, 9), st.none(), st.sampled_from(["1.5", "x"])), max_size=3)
VECTORS = st.one_of(NUMBERS, NUMBERS.map(str), NUMBERS.map(lambda items: "|".join(map(str, items))), st.none())


@given(st.lists(VECTORS, min_size=1, max_size=3))
@settings(max_examples=400)
def test_a_vector_gets_the_same_floats_or_the_same_refusal_on_every_path(values):
    schema = Schema(entities={"e": {"key": "k"}}, candidate={"e.x": {"type": "vector", "size": 2}})
    encoder = Encoder(schema, {}, {}, {"e.x": Scaling(np.ones(2), np.full(2, 3.0))})
    coders = ValueEncoders(encoder)

    def attempt(encode):
        try:
            return b"".join(encode())
        except InputError:
            return "refused"

    def in_bulk():
        inputs = encoder.encode_chunk(Chunk({"e.x": series_of(values)}, "a file", np.arange(len(values))))
        return [inputs[encoder.vector_specs()[0][0].name].tobytes()]

    def stored():
        for value in values:
            problem, _, packed = RecordEncoder(schema, "e", coders).encode("k", json.dumps({"x": value}).encode())
            if problem:
                raise InputError
            yield packed

    assert attempt(in_bulk) == attempt(stored) == attempt(lambda: map(coders.features["e.x"], values))
