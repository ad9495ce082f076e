"""Each row of a file or a folder is read once, or is counted as skipped, or the whole is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
import uuid
import zipfile
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from clickscore.errors import InputError
from clickscore.tables.formats import delimited, json_lines
from clickscore.tables.formats.text import zstd
from clickscore.tables.reader import describe_skipped, open_table

NAMES = ["id", "title", "price"]
CLEAN = "id,title,price\n1,a,1.5\n2,b,2.5\n"
ROWS = [("1", "a", "1.5"), ("2", "b", "2.5")]


def rows_of(source, names=NAMES, columns=None, **options):
    files = open_table(source, names, columns)
    chunks = (chunk for file in files for chunk in file.chunks(names, **options))
    return [row for chunk in chunks for row in pl.DataFrame(chunk.columns).rows()]


def saved(folder, content, name="a.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read_in_blocks(path, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", size)
        return rows_of(path)


def titles(letters):
    return st.lists(st.text(letters, min_size=1, max_size=5).map(str.strip).filter(bool), min_size=1, max_size=8)


def numbered(texts):
    return [(str(at), title, "9.5") for at, title in enumerate(texts)]


@given(titles('a ,;"\\\n\té'), st.sampled_from(",;\t|"), st.sampled_from([7, 2**20]), st.sampled_from([0, 1]))
def test_a_file_that_is_quoted_by_the_rules_gives_every_cell(tmp_path_factory, texts, separator, size, quoting):
    assume(not any(separator in title and "\n" in title for title in texts))  # its lines may also be read as rows
    content = io.StringIO()
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([NAMES, *numbered(texts)])
    assert read_in_blocks(saved(tmp_path_factory.getbasetemp(), content.getvalue()), size) == numbered(texts)


@given(titles('a ,"'), st.sampled_from([7, 2**20]))
@example(['TV 55"', "b", 'TV 65"'], 2**20)
def test_a_file_with_quotes_escaped_by_backslashes_gives_every_cell(tmp_path_factory, texts, size):
    cells = ['"' + title.replace('"', '\\"') + '"' if set(title) & set(',"') else title for title in texts]
    content = "".join(",".join(row) + "\n" for row in [NAMES, *numbered(cells)])
    assert read_in_blocks(saved(tmp_path_factory.getbasetemp(), content), size) == numbered(texts)


@given(titles('a "\\'), st.sampled_from(",;\t\x01"), st.sampled_from([7, 2**20]))
@example(['"Night', "b", "c", 'TV 55"'], ",", 2**20)
@example(['"Night', 'TV 55"'], "\t", 7)
def test_stray_quotes_never_lose_a_row(tmp_path_factory, texts, separator, size):
    content = "".join(separator.join(row) + "\n" for row in [NAMES, *numbered(texts)])
    try:
        read = read_in_blocks(saved(tmp_path_factory.getbasetemp(), content), size)
    except InputError as error:
        assert separator in ",;" and "row " in str(error) and "quote" in str(error)
    else:
        assert [(key, price) for key, _, price in read] == [(key, price) for key, _, price in numbered(texts)]


@pytest.mark.parametrize(
    "rows", ['bob,"Best tv,1\nal3x,screen 55",0\n', '1,"tv,1\n\\N,55",0\n', '1,"tv\n2,b\n3,c\n4,55"\n']
)
def test_stray_quotes_are_seen_whatever_the_keys_and_in_short_rows(tmp_path, rows):
    with pytest.raises(InputError, match="row 2: a quote there would join"):
        rows_of(saved(tmp_path, "id,title,price\n" + rows))


@pytest.mark.parametrize(
    "cell", ["[\n  17,\n  18,\n  19\n]", "Dear Ann, hello\nfirst, 2nd, third", "1 Main St\nFlat 2"]
)
def test_line_breaks_in_prose_in_printed_arrays_and_in_the_header_are_read(tmp_path, cell):
    assert rows_of(saved(tmp_path, f'id,title\n1,"{cell}"\n'), ["id", "title"]) == [("1", cell)]
    assert rows_of(saved(tmp_path, f'id,"size\n(cm)",title\n1,2,"{cell}"\n'), ["id", "title"]) == [("1", cell)]


@given(st.lists(st.sampled_from(["1,a,1.5", '2,"b",2.5', "3", "", ",,", " ", '"",,', "id,title,price"]), max_size=12))
def test_each_line_is_read_or_counted(tmp_path_factory, lines):
    (file,) = open_table(saved(tmp_path_factory.getbasetemp(), "\n".join(["Ads", "id,title,price", *lines, ""])), NAMES)
    numbers = [number for chunk in file.chunks(NAMES) for number in chunk.row_numbers.tolist()]
    assert numbers == [at for at, line in enumerate(lines, 3) if line[:1].isdigit()]
    assert len(numbers) + file.skipped.total() == 1 + len(lines)
    assert "skipped 1 row above the header, in " in next(describe_skipped([file]))


@pytest.mark.parametrize("order", [["id", "title", "price"], ["id", "price", "title"]])
def test_a_file_that_is_cut_inside_its_last_row_is_refused(tmp_path, order):
    table = pl.DataFrame({"id": range(100, 130), "title": "a title", "price": "11.87"}).select(order)
    for whole, name in ((table.write_csv(), "a.csv"), (table.write_ndjson(), "a.jsonl")):
        assert len(rows_of(saved(tmp_path, whole.rstrip(), name))) == 30
        for end in range(whole.rstrip().rindex("\n") + 2, len(whole) - 1):
            with pytest.raises(InputError, match=r"row 3[01].*cut off"):
                rows_of(saved(tmp_path, whole[:end], name))


def test_rows_without_a_header_are_all_kept_and_rows_above_one_are_refused(tmp_path):
    assert rows_of(saved(tmp_path, "1,a\n2\n3,c,4\n"), columns=NAMES) == [
        ("1", "a", None),
        ("2", None, None),
        ("3", "c", "4"),
    ]
    assert rows_of(saved(tmp_path, "price,id,title\n1.5,1,a\n2.5,2,b\n"), columns=NAMES) == ROWS
    assert rows_of(saved(tmp_path, "1,a\n2,id\n3,b\n"), ["id"], ["id", "p"]) == [("1",), ("2",), ("3",)]
    with pytest.raises(InputError, match="3 rows above its header"):
        rows_of(saved(tmp_path, "1,a,2\n" * 3 + CLEAN))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_content_is_known_without_a_suffix(tmp_path, pack):
    as_json = "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS)
    for content in [as_json, *(CLEAN.replace(",", separator) for separator in (",", "\x01", "::", " ", ", "))]:
        read = rows_of(saved(tmp_path, pack(content.encode()), "000000_0"))
        assert [tuple(map(str.strip, row)) for row in read] == ROWS


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, CLEAN)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped("a.csv"), "compressed archive"),
        (zipped("xl/workbook.xml"), "spreadsheet"),
        (b"\x04\x22\x4d\x18abc", "compressed in a way"),
        (b"ORC\x0a\x00", "ORC"),
        (bz2.compress(CLEAN.encode())[:-9], "cannot be read"),
        (CLEAN.replace(",", "~"), "separator must be"),
        (CLEAN.replace(",", "   "), "separator must be"),
        (CLEAN.partition("\n")[2], "no header"),
        ('[\n{"id": 1}\n]\n', "one JSON object on each line"),
        ('id,title,price\n1,"a,1.5\n2,b,2.5\n', "row 2: a quote there is never closed"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_refusal_names_the_real_cause(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        rows_of(saved(tmp_path, content))


@pytest.mark.parametrize("pattern", ["t", "t/**/*", "t/**", "t/*", "t/*/*"])
def test_a_folders_temporary_and_descriptive_files_are_not_rows(tmp_path, pattern):
    saved(tmp_path, CLEAN, "t/_day=1/part-0.csv")
    saved(tmp_path, gzip.compress(b""), "t/_day=1/part-1.csv.gz")
    for name in [
        "_temporary/0/part-2.csv",
        ".staging/part-3.csv",
        "part-4.csv._COPYING_",
        "part-5.csv.tmp",
        "manifest",
    ]:
        saved(tmp_path, CLEAN, f"t/{name}")
        saved(tmp_path, CLEAN, f"t/_day=1/{name}")
    assert rows_of([tmp_path / pattern, tmp_path / "t/../t/_day=1/part-0.csv"]) == ROWS


def test_a_linked_partition_is_read_and_a_compressed_copy_is_refused(tmp_path):
    saved(tmp_path, CLEAN, "t/a.csv")
    (tmp_path / "t/day=2").symlink_to(saved(tmp_path, CLEAN, "elsewhere/b.csv").parent)
    assert rows_of(tmp_path / "t") == ROWS * 2
    saved(tmp_path, gzip.compress(CLEAN.encode()), "t/a.csv.gz")
    with pytest.raises(InputError, match="same rows twice"):
        rows_of(tmp_path / "t")


@pytest.mark.parametrize("pattern", ["t", "t/data", "t/**/*.parquet"])
@pytest.mark.parametrize(
    ("log", "name"), [("_delta_log/0.json", "Delta"), (".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_format_that_keeps_deleted_rows_is_refused_by_name(tmp_path, pattern, log, name):
    saved(tmp_path, "{}", f"t/{log}")
    pl.DataFrame(ROWS, NAMES, orient="row").write_parquet(saved(tmp_path, "", "t/data/0.parquet"))
    with pytest.raises(InputError, match=name):
        rows_of(tmp_path / pattern)


def test_json_lines_finds_a_name_that_comes_late_and_parses_other_lines_once(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(json_lines, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(json_lines, "_decode_object", lambda line: parsed.append(line) or json.loads(line))
    path = saved(tmp_path, '{"id": 1}\n' * 5000 + '{"id": 2, "Price": 3}\n', "a.jsonl")
    (file,) = open_table(path, ["id", "price", "never"])
    assert [price for chunk in file.chunks(["price"]) for price in chunk.columns["price"]] == [None] * 5000 + [3]
    assert len(parsed) < 5400
    assert rows_of(saved(tmp_path, '{"id": 1}\n' * 150 + '{"ID": 2}\n', "b.jsonl"), ["id"])[-1] == (2,)


def test_parquet_types_keep_their_values_or_are_refused_by_column(tmp_path):
    key, path = uuid.UUID(int=2**127 + 5), tmp_path / "a.parquet"
    columns = {
        "long": pl.Series([Decimal(7103057685633208321)], dtype=pl.Decimal(38, 9)),
        "short": pl.Series([Decimal("1.50")], dtype=pl.Decimal(9, 2)),
        "uuid": [key.bytes],
        "text": [b"sixteen letters!"],
        "map": pl.Series([[{"key": 1, "value": 2}]]).list.to_map(),
        "blob": [b"\xff"],
        "narrow": pl.Series([2**24 + 1], dtype=pl.Float32),
        "user": [{"age": 3}],
    }
    pl.DataFrame(columns).write_parquet(path)
    assert rows_of(path, list(columns)[:5]) == [("7103057685633208321", "1.5", str(key), "sixteen letters!", {"1": 2})]
    assert rows_of(path, ["narrow"]) == [(2**24,)]
    for name, words in {
        "blob": "column 'blob': it holds binary",
        "narrow": "lost digits",
        "user.age": "flatten",
    }.items():
        with pytest.raises(InputError, match=words):
            rows_of(path, [name], ids=["narrow"])


def test_any_file_of_a_table_may_show_the_order_of_its_dates(tmp_path):
    saved(tmp_path, "t,x\n01/03/2024,1\n", "t/1.csv")
    saved(tmp_path, "t,x\n13/03/2024,1\n", "t/2.csv")
    assert rows_of(tmp_path / "t", ["t"], dates=["t"]) == [("2024-03-01",), ("2024-03-13",)]
    saved(tmp_path, "t,x\n03/14/2024,1\n", "t/3.csv")
    assert rows_of(tmp_path / "t", ["t"], dates=["t"])[0] == ("01/03/2024",)
