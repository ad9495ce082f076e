"""`features load` loses nothing: not to an older file, and not to a Redis that is full."""

import json

import polars as pl
import pytest

from tests.support.helpers import mistake, ok
from tests.support.processes import Redis


def command(redis, folder, content, *options):
    (folder / "t.csv").write_text(content)
    return ["features", "load", "ad", folder / "t.csv", "--key", "id", "--redis", redis.url, *options]


def stored(redis, column):
    return {key[-1:].decode(): json.loads(redis.client.get(key))[column] for key in redis.client.keys("features:ad:*")}


def test_an_older_row_never_replaces_a_newer_record(running, tmp_path):
    redis = running(Redis(tmp_path / "redis"))
    ok(*command(redis, tmp_path, "id,t,x\n1,03/03/2024,new\n2,25/02/2024,old\n", "--time", "t"))
    older = "id,t,x\n1,2024-03-01,old\n2,2024-03-01,new\n3,2024-03-01,new\n"

    for options in (["--time", "t"], []):
        assert "loaded 2 ad records" in (said := ok(*command(redis, tmp_path, older, *options)).out)
        assert "kept 1 newer" in said and stored(redis, "x") == dict.fromkeys("123", "new")

    ok(*command(redis, tmp_path, older, "--time", "t", "--replace"))
    assert stored(redis, "x")["1"] == "old"


def test_a_stored_time_that_is_unclear_is_not_overwritten(running, tmp_path):
    redis = running(Redis(tmp_path / "redis"))
    ok(*command(redis, tmp_path, "id,t,x\n2,05/04/2024,new\n"))
    assert "--replace" in mistake(*command(redis, tmp_path, "id,t,x\n2,20/03/2024,old\n", "--time", "t"))
    assert stored(redis, "x") == {"2": "new"}


def test_a_table_without_a_header_and_a_packed_time_can_be_stated(running, tmp_path):
    redis = running(Redis(tmp_path / "redis"))
    load = command(redis, tmp_path, "1|14102101|b\n1|14102100|a\n", "--columns", "id,t,x", "--time", "t")
    assert "'%y%m%d%H'" in mistake(*load)
    ok(*load, "--time-format", "%y%m%d%H")
    assert stored(redis, "x") == {"1": "b"}


def test_a_number_that_bulk_reading_refuses_is_not_stored_as_a_good_one(running, tmp_path):
    redis = running(Redis(tmp_path / "redis"))
    assert "could be 1234 or 1.234" in mistake(*command(redis, tmp_path, "id;x\n1;2,5\n2;1.234\n"))
    ok(*command(redis, tmp_path, '{"id": 1, "x": 1.5}\n{"id": 2, "x": Infinity}\n'))
    assert stored(redis, "x") == {"1": "1.5", "2": "inf"}


def test_a_cut_file_writes_nothing(running, tmp_path):
    redis = running(Redis(tmp_path / "redis"))
    whole = "id,price\n1,2.50\n2,3.25\n3,9.99\n4,11.87\n"
    ok(*command(redis, tmp_path, whole))
    assert "row 5 looks cut off" in mistake(*command(redis, tmp_path, whole[:-5]))
    assert stored(redis, "price")["4"] == "11.87"


@pytest.mark.parametrize(
    ("forbidden", "growing", "words"),
    [(False, False, "nothing was loaded"), (False, True, "were evicted"), (True, False, "are gone already")],
)
def test_a_load_that_does_not_fit_fails(running, tmp_path, forbidden, growing, words):
    redis = running(Redis(tmp_path / "redis", "--maxmemory", "5mb", "--maxmemory-policy", "allkeys-lru"))
    table = pl.DataFrame({"id": range(10_000), "x": "x"})
    if growing:
        ok(*command(redis, tmp_path, table.write_csv()))
    if forbidden:
        redis.client.execute_command("ACL", "SETUSER", "default", "-info")
    assert words in mistake(*command(redis, tmp_path, table.with_columns(x=pl.lit("x" * 600)).write_csv()))
    assert forbidden or growing or redis.client.dbsize() == 0
