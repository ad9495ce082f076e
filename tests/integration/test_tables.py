"""Files as people and their tools save them."""

import gzip
import json
from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

from clickscore.cpus import prefetch
from clickscore.errors import InputError
from clickscore.tables.formats import base, delimited, json_lines
from clickscore.tables.key_index import KeyIndex
from clickscore.tables.reader import open_table
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import NOT_FOUND, value_hash
from clickscore.values.lists import members
from clickscore.values.scalars import canonical_text, number
from clickscore.values.times import read_times, to_datetime
from tests.support import shop
from tests.support.helpers import mistake, offline_scores, ok

CLEAN = 'id,price,tags\n17,1.5,"a,b"\n017,,c\nNA,2000.25,\n'
MEANING = {"id": ["17", "017", "NA"], "price": [1.5, None, 2000.25], "tags": [["a", "b"], ["c"], []]}
RULES = {"id": canonical_text, "price": number, "tags": lambda value: members(value, ",", None)}

SAVED_AS = {
    "clean.csv": CLEAN,
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "no-last-newline.txt": CLEAN.rstrip(),
    "german.csv": "id;price;tags\n17;1,5;a,b\n017;k;c\nNA;2.000,25;\n".replace("k", "#N/A"),
    "tabs.tsv": "id\tprice\ttags\n17\t1.5\ta,b\n017\tNULL\tc\nNA\t2000.25\t\n",
    "pipes.csv": "id|price|tags\n17|1.5|a,b\n017||c\nNA|2000.25|\n",
    "quoted.csv": '"id","price","tags"\n"17","1.5","a,b"\n"017","","c"\n"NA","2,000.25",""\n',
    "title.csv": 'Ads, by id and price\n"exported ""today""",,\n\n' + CLEAN,
    "excel-hint.csv": "sep=,\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,,\n"),
    "blank-rows.csv": CLEAN.replace("\n", "\n   \n"),
    "headers.csv": CLEAN.replace("id,price,tags", " ID ,Price, TAGS"),
    "padded.csv": 'id,price,tags\n 17 , 1.5 ,"a, b"\n017, ,c\nNA,2000.25, \n',
    "trailing-commas.csv": CLEAN.replace("\n", ",,\n"),
    "pandas.csv": ",tags,price,id\n0,\"['a', 'b']\",1.5,17.0\n1,['c'],nan,017\n2,[],2000.25,NA\n",
    "multiline.csv": 'id,note,price,tags\n17,"two\nlines",1.5,"a,b"\n017,,,c\nNA,,2000.25,\n',
    "inches.tsv": 'id\tnote\tprice\ttags\n17\t5" tv\t1.5\ta,b\n017\t\t\tc\nNA\t7" tv\t2000.25\t\n',
    "one-inch.csv": 'id,note,price,tags\n17,5" tv,1.5,"a,b"\n017,,,c\nNA,,2000.25,\n',
    "rows.jsonl": '{"id": 17, "price": 1.5, "tags": ["a", "b"]}\n\n{"id": "017", "price": NaN, "tags": "c"}\n'
    '{"id": "NA", "price": "2000.25"}\n',
}


def meaning(path):
    read = {name: [] for name in RULES}
    for file in open_table(path, RULES):
        for chunk in file.chunks(RULES):
            for name, rule in RULES.items():
                values, codes = chunk.apply_distinct(name, rule)
                read[name] += [values[code] for code in codes]
    return read


@pytest.mark.parametrize("block_bytes", [11, 2**20])
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, monkeypatch, name, zipped, block_bytes):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(json_lines, "BLOCK_BYTES", block_bytes)
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes((gzip.compress if zipped else bytes)(SAVED_AS[name].encode()))
    assert meaning(path) == MEANING


def test_parquet_types_and_a_folder_of_parts_read_as_the_clean_file(tmp_path):
    table = pl.DataFrame(MEANING).cast({"id": pl.Categorical, "price": pl.Float32, "tags": pl.List(pl.Categorical)})
    table.write_parquet(tmp_path / "whole [1].parquet")
    for at, key in enumerate(MEANING["id"]):
        (folder := tmp_path / "parts" / f"n={at}" / f"id={key}").mkdir(parents=True)
        table[at].drop("id").write_parquet(folder / "part-0.snappy.parquet")
        (folder / ".part-0.crc").write_text("x")
    (tmp_path / "parts/_SUCCESS").touch()
    assert meaning(tmp_path / "whole [1].parquet") == meaning(tmp_path / "parts") == MEANING
    assert meaning(tmp_path / "parts/**/*.parquet") == MEANING


def test_no_type_is_guessed_from_the_first_rows_and_chunks_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_ROWS", 64)
    ids = [*range(5000), "007", "1e5", 2**64 + 1]
    (tmp_path / "a.csv").write_text("id,price,tags\n" + "".join(f"{each},1,\n" for each in ids))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": each}) + "\n" for each in ids[:-1]))
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write(json.dumps({"id": ids[-1], "price": 1, "tags": []}))
    assert meaning(tmp_path / "a.csv")["id"] == meaning(tmp_path / "a.jsonl")["id"] == list(map(str, ids))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"id,prize,tags\n1,2,3\n", "no column 'price' .did you mean 'prize'"),
        ("a.csv", b"id,Price,PRICE,tags\n1,2,3,4\n", "'Price' or 'PRICE'"),
        ("a.csv", b"title\nid;price;tags\n1;2;3\n\n2;1,234;3\n", "row 5, column 'price': '1,234' could be"),
        ("a.csv", b"id,price,tags\n1,2,3\n1,2,5,4\n", "row 3: it has 4 cells"),
        ("a.csv", b"id,price,tags\n1,2,3\n1,2\n4,5,6\n", None),
        ("a.csv", "id,price,tags\nJosé,2,3\n".encode("latin-1"), "UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
        (
            "a.csv.gz",
            gzip.compress(b"id,price,tags\n" + b"".join(b"%d,2,3\n" % n for n in range(9999)))[:-900],
            "a.csv.gz",
        ),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.jsonl", b'{"id": 1}\n[2]\n', "row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_file_is_an_error_that_names_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    if words is None:  # spreadsheets leave out trailing empty cells
        assert meaning(tmp_path / name)["tags"] == [["3"], [], ["6"]]
        return
    with pytest.raises(InputError, match=words):
        meaning(tmp_path / name)


MOMENT = datetime(2024, 3, 1, 14, 30, tzinfo=UTC)
SECONDS = int(MOMENT.timestamp())


def time_of(value):
    return to_datetime(int(read_times(Chunk({"t": pl.Series([value])}, "log", np.array([2])), "t")[0]))


@pytest.mark.parametrize(
    "value",
    [SECONDS, SECONDS * 1000, f"{SECONDS}.0", SECONDS * 10**6, SECONDS * 10**9, "2024-03-01 14:30",
     "2024-03-01T14:30:00Z",
     "2024-03-01T15:30:00.000+01:00", "2024/3/1 14:30:00", "01.03.2024 14:30", "2024-03-01 14:30:00 UTC",
     "1 Mar 2024 14:30", "March 1, 2024 2:30 PM", "20240301T143000", 20240301143000],
)  # fmt: skip
def test_times_are_read_in_their_usual_spellings(value):
    assert time_of(value) == MOMENT


def test_a_date_is_its_midnight_and_an_unclear_one_is_an_error():
    assert time_of(20240301) == time_of("2024-03-01") == MOMENT.replace(hour=0, minute=0)
    for value in ("01/03/2024", "soon", None):
        with pytest.raises(InputError, match="row 2, column 't'"):
            time_of(value)


def test_slashed_dates_are_read_when_some_day_shows_their_order(tmp_path):
    for rows in (["01/03/2024 14:30", "25/03/2024"], ["3/1/2024 2:30 PM", "3/25/2024"]):
        (tmp_path / "a.csv").write_text("t,x\n" + "".join(f"{row},1\n" for row in rows))
        (chunk,) = open_table(tmp_path / "a.csv", ["t"])[0].chunks(["t"], dates=["t"])
        assert to_datetime(int(read_times(chunk, "t")[0])) == MOMENT


def test_parquet_times_are_read_in_any_zone(tmp_path):
    table = pl.DataFrame({"t": [MOMENT], "d": [date(2024, 3, 1)]})
    table.with_columns(pl.col("t").dt.convert_time_zone("Asia/Tokyo")).write_parquet(tmp_path / "a.parquet")
    (chunk,) = open_table(tmp_path / "a.parquet", [])[0].chunks("td")
    assert [to_datetime(int(read_times(chunk, name)[0])) for name in "td"] == [MOMENT, MOMENT.replace(hour=0, minute=0)]


@pytest.mark.parametrize("seed", range(5))
def test_a_join_takes_the_latest_row_strictly_before_the_impression(tmp_path, seed):
    random = np.random.default_rng(seed)
    history = pl.DataFrame({"key": random.integers(6, size=40), "t": random.integers(20, size=40)}).unique(
        maintain_order=True
    )
    history.write_csv(tmp_path / "h.csv")
    keys, times = random.integers(8, size=200), random.integers(22, size=200)

    index = KeyIndex(open_table(tmp_path / "h.csv", ["key"]), "key", "t", "epoch_s")
    found = index.indices_of(np.array([value_hash(int(key)) for key in keys], np.uint64), times * 10**6)

    for key, time, row in zip(keys, times, found, strict=True):
        earlier = [(t, at) for at, (own, t) in enumerate(history.rows()) if own == key and t < time]
        assert row == max(earlier, default=(0, NOT_FOUND))[1]


class TestScore:
    def test_a_column_in_the_rows_beats_the_table_and_time_picks_the_history_row(self, trained, repository, tmp_path):
        rows = pl.DataFrame(
            {"user_id": 7, "device": "phone", "ad_id": [0, 0, 0], "time": 1_700_001_500 + np.arange(-1, 2)}
        )
        views = shop.tables()["ad_live"]["views"].gather([0, 0, shop.ADS])
        rows.write_csv(tmp_path / "joined.csv")
        rows.with_columns(views.alias("ad_live.views")).drop("time").write_parquet(tmp_path / "inline.parquet")
        joined, inline = (
            offline_scores("shop", tmp_path / name, repository, *shop.table_options(trained))
            for name in ("joined.csv", "inline.parquet")
        )
        assert joined.tolist() == inline.tolist() and joined[0] == joined[1] != joined[2]

    def test_a_failure_leaves_the_output_as_it_was(self, trained, repository, tmp_path):
        (rows := tmp_path / "rows.csv").write_text(
            "user_id,device,ad_id,time,hour\n1,phone,1,1.7e9,9\n1,phone,1,1.7e9,noon\n"
        )
        (out := tmp_path / "out.csv").write_text("kept")
        command = ["score", "shop", rows, "--repository", repository, "--out"]
        assert "row 3, column 'hour'" in mistake(*command, out, *shop.table_options(trained))
        assert "no table for entity 'user'" in mistake(*command, out)
        assert "one of the inputs" in mistake(*command, rows, *shop.table_options(trained))
        assert "no version 5" in mistake(*command, out, "--version", 5)
        assert out.read_text() == "kept" and sorted(path.name for path in tmp_path.iterdir()) == [
            "models",
            "out.csv",
            "rows.csv",
        ]

    @pytest.mark.parametrize("name", ["out.parquet", "out.csv.gz", "out.tsv", "out.jsonl"])
    def test_the_output_follows_its_suffix_and_carries_columns_over(self, trained, repository, tmp_path, name):
        rows = shop.tables()["log"].head(6).with_columns(row=pl.Series(["007", "b", "-c_1", "d", "=1+1", None]))
        (tmp_path / "in").mkdir()
        rows[:3].write_csv(tmp_path / "in/1.csv")
        rows[3:].write_parquet(tmp_path / "in/2.parquet")
        options = ["--repository", repository, *shop.table_options(trained)]

        ok("score", "shop", tmp_path / "in", "--out", tmp_path / name, "--keep", "row", "--keep", "ad_id", *options)

        content = (tmp_path / name).read_bytes()
        assert content.startswith(
            {"out.parquet": b"PAR1", "out.csv.gz": b"\x1f\x8b", "out.tsv": b"row\tad_id\tscore"}.get(name, b"{")
        )
        chunks = open_table(tmp_path / name, ["score"])[0].chunks(["row", "ad_id", "score"])
        written = pl.concat(pl.DataFrame(chunk.columns) for chunk in chunks)
        formula = "'=1+1" if "sv" in name else "=1+1"
        assert written["row"].to_list() == ["007", "b", "-c_1", "d", formula, None]
        assert written["ad_id"].cast(int).equals(rows["ad_id"])
        expected = offline_scores("shop", tmp_path / "in", repository, *shop.table_options(trained))
        assert written["score"].cast(float).to_list() == expected.tolist()

    def test_kept_columns_keep_their_types_and_their_spelling(self, trained, repository, tmp_path):
        rows = shop.tables()["log"].head(2).with_columns(day=date(2024, 3, 1), time=pl.lit("14/03/2024 21:20"))
        rows.write_parquet(tmp_path / "in.parquet")
        options = ["--keep", "time", "--keep", "day", "--repository", repository, *shop.table_options(trained)]
        ok("score", "shop", tmp_path / "in.parquet", "--out", tmp_path / "out.parquet", *options)
        assert pl.read_parquet(tmp_path / "out.parquet").drop("score").rows() == rows.select("time", "day").rows()

    def test_skipped_rows_and_a_feature_that_is_mostly_unseen_are_reported(self, trained, repository, tmp_path):
        command = [
            "score",
            "shop",
            tmp_path / "rows.csv",
            "--repository",
            repository,
            *shop.table_options(trained),
            "--out",
        ]
        shop.tables()["log"].write_csv(tmp_path / "rows.csv")
        assert "warning" not in ok(*command, tmp_path / "out.csv").err
        assert "cannot write" in mistake(*command, tmp_path / "out.xlsx")
        (tmp_path / "rows.csv").write_text(shop.tables()["log"].write_csv().replace("phone", "PHONE") + ",,\n")
        said = ok(*command, tmp_path / "out.csv").err
        assert "of the values of 'device' are unseen, against 0% in training" in said and said.count("warning") == 1
        assert "skipped 1 row with no cell filled" in said

    def test_no_rows_give_a_header(self, trained, repository, tmp_path):
        (rows := tmp_path / "rows.csv").write_text("user_id,device,ad_id,time\n")
        ok(
            "score",
            "shop",
            rows,
            "--repository",
            repository,
            "--out",
            tmp_path / "out.csv",
            *shop.table_options(trained),
        )
        assert (tmp_path / "out.csv").read_text() == "score\n"


def test_reading_ahead_keeps_the_order_and_raises_where_the_reader_did():
    def items():
        yield from (None, 0, [])
        raise InputError("row 4")

    taken = []
    with pytest.raises(InputError, match="row 4"):
        taken.extend(prefetch(items()))
    assert taken == [None, 0, []]
