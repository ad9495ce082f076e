import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import NumberField
from clickscore.encoding.parsing import ParsedColumn
from clickscore.errors import BadValue
from clickscore.schema import Feature, Schema
from clickscore.tables.dtypes import series_of
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import text_hash, value_hash
from clickscore.values.lists import members
from clickscore.values.scalars import canonical_text, mapping, number, plain_text
from clickscore_training.data.vocabulary import quantile_edges

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(1 - 2**53, 2**53 - 1) | st.just(float("nan")),
    st.text(max_size=8),
    st.sampled_from(["17", "17.0", " 17 ", "017", "TRUE", "NA"]),
)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (17, "17"), (17.0, "17"), ("17.00", "17"), (" 17 ", "17"), ("-3.0", "-3"), (-0.0, "0"),
        (2**53 + 1, "9007199254740993"), (2.0**53 - 1, "9007199254740991"),
        (True, "true"), ("FALSE", "false"), (0.1, "0.1"),
        ("017", "017"), ("017.0", "017.0"), ("1.10", "1.10"), ("NA", "NA"), ("78e20390", "78e20390"),
        (None, None), (float("nan"), None), ("", None), ("  ", None),
    ],
)  # fmt: skip
def test_canonical_text_follows_the_bundle_format(value, text):
    assert canonical_text(value) == text


def test_format_1_keeps_the_text_of_what_format_2_refuses_or_rewrites():
    values = [2.0**53, 2.0**54, "1e+05", "\\N", "Zu\u0308rich"]
    assert list(map(plain_text, values)) == ["9007199254740992", "1.8014398509481984e+16", *values[2:]]


def test_the_hash_is_xxh3_64_of_utf8():
    assert text_hash("") == 0x2D06800538D394C2
    assert value_hash(17.0) == text_hash("17") != value_hash("017")


@pytest.mark.parametrize(
    ("value", "amount"),
    [
        ("1,5", 1.5), ("0,125", 0.125), ("1.234,5", 1234.5), ("1,234.5", 1234.5), ("1,234,567", 1234567),
        ("1 234,5", 1234.5), ("1.234", 1.234), ("1e3", 1000), (" -2 ", -2), (True, 1), ("false", 0), (1e39, 1e39),
        ("NA", None), ("#N/A", None), ("null", None), ("NaN", None), ("", None), (None, None),
    ],
)  # fmt: skip
def test_numbers_are_read_as_people_write_them(value, amount):
    assert number(value) == amount


@pytest.mark.parametrize("value", ["1,234", "abc", "inf", "1e999", 10**400, "1_000", "1,2,3", [1], {"a": 1}])
def test_a_number_without_one_finite_meaning_is_refused(value):
    with pytest.raises(BadValue):
        number(value)


def test_a_list_means_the_same_in_every_form():
    forms = ["39, 68", [39, 68], ["39", 68.0, None], '["39","68"]', "39,68,"]
    assert {tuple(members(form, ",", None)) for form in forms} == {("39", "68")}
    assert members(39, ",", None) == ["39"]
    assert members("a|b|c", "|", 2) == ["b", "c"]
    with pytest.raises(BadValue, match="max_length"):
        members([1] * 1001, ",", None)


def test_a_map_is_keyed_by_canonical_text():
    assert mapping('{"17.0": 2, "9": null}') == mapping({"17": 2}) == {"17": 2}
    assert mapping(None) == mapping("") == {}
    with pytest.raises(BadValue):
        mapping("[1]")


@given(scalars)
def test_a_value_keeps_its_text_through_json_and_through_text(value):
    text = canonical_text(value)
    assert canonical_text(json.loads(json.dumps(value))) == text
    assert canonical_text(text) == text or text == "-0"


@given(st.lists(scalars, min_size=1, max_size=12), st.lists(st.floats(-5, 5) | st.none(), min_size=12, max_size=12))
def test_bulk_and_single_encoding_agree_and_stay_inside_each_field(tmp_path_factory, values, numbers):
    schema = Schema(candidate={"c": "category", "n": "number", "l": {"type": "list", "separator": "\0"}})
    known = np.unique(np.array([value_hash(each) for each in values[::2] if canonical_text(each)], np.uint64))
    folder = tmp_path_factory.mktemp("encoder")
    Encoder(schema, {"c": known, "l": known}, {"n": [-1, 0, 2.5]}).save(folder)
    encoder = Encoder.load(schema, folder)
    rows = [{"c": value, "n": numbers[at], "l": values[:at]} for at, value in enumerate(values)]
    columns = {name: series_of([row[name] for row in rows]) for name in "cnl"}

    bulk = encoder.encode_chunk(Chunk(columns, "test", np.arange(len(rows))))

    single = encoder.encode_rows(rows, "candidate")
    assert {name: ids.tolist() for name, ids in bulk.items()} == {name: ids.tolist() for name, ids in single.items()}
    field = encoder.fields["c"]
    for value, row in zip(values, bulk["candidate"][:, 0], strict=True):
        assert 0 < field.missing <= row < field.end <= encoder.num_embeddings
        assert (row == field.missing) == (canonical_text(value) is None)
        assert (row >= field.first_known) == (value_hash(value) in known.tolist())


def test_buckets_share_the_rows_and_a_common_value_takes_only_one():
    spread = np.random.default_rng(0).random(1600)
    assert np.ptp(np.bincount(np.searchsorted(quantile_edges(spread, 16), spread))) <= 1
    edges = quantile_edges(np.concatenate([np.zeros(30_000), 1 + spread]), 16)
    assert len(edges) == 15 and 0 < edges[0] < 1
    assert quantile_edges(np.array([1.0] * 999 + [0.0, np.nan]), 16) == [0.5]
    assert quantile_edges(np.array([np.nan]), 16) == []


def test_a_bad_cell_is_named_by_file_row_and_column():
    chunk = Chunk({"price": pl.Series(["1", "1", "cheap"])}, "ads.csv", np.array([2, 3, 4]))
    with pytest.raises(Exception, match=r"ads.csv, row 4, column 'price': 'cheap' is not a number"):
        chunk.floats("price", number)


@given(st.lists(st.integers(0, 300) | st.none(), max_size=400), st.sampled_from([pl.Int64, pl.Float64, pl.String]))
def test_distinct_gives_each_values_first_row(values, dtype):
    column = pl.Series(values, dtype=pl.Int64).cast(dtype)
    distinct, codes = Chunk({"v": column}, "a file", np.arange(len(values))).distinct("v")
    assert distinct.row_numbers.tolist() == list(map(values.index, dict.fromkeys(values)))
    assert distinct.columns["v"].gather(codes).to_list() == column.to_list()


@pytest.mark.parametrize("edges", [0, 15, 200, 300])
def test_a_column_falls_in_the_buckets_of_its_single_values(edges):
    field, numbers = (
        NumberField("n", Feature(type="number"), 5, range(edges)),
        [*np.arange(-1, 302, 0.5).tolist(), np.nan],
    )
    assert field.encode_column(ParsedColumn(np.array(numbers)))[:, 0].tolist() == list(map(field.encode_one, numbers))
