"""Memory follows the job: not the longest list times the rows, and not a file's size."""

import sys

import numpy as np
import polars as pl

from tests.support.helpers import mistake, peak_mb
from tests.support.processes import CLICKSCORE

READ = "import sys, time; from clickscore.tables.reader import open_table as t; "
READ += "[time.sleep(0.005) for _ in t(sys.argv[1], [])[0].chunks('abcdefgh')]"


def test_long_lists_in_a_few_rows_or_in_a_joined_table_cost_only_their_length(tmp_path):
    random, rows, long = np.random.default_rng(0), 150_000, [str(at % 5) for at in range(1000)]
    columns = {"user": random.integers(2000, size=rows), "ad": random.integers(50, size=rows), "tags": "1,2"}
    log = pl.DataFrame(columns | {"click": random.random(rows) < 0.2})
    log.with_columns(
        tags=pl.when(pl.int_range(rows) % 100 == 0).then(pl.lit(",".join(long))).otherwise("tags")
    ).write_csv(tmp_path / "log.csv")
    pl.DataFrame({"user": range(2000), "past": [long] * 20 + [["1"]] * 1980}).write_parquet(tmp_path / "user.parquet")
    (tmp_path / "e.yaml").write_text(
        "name: e\ndata: {train: log.csv, label: click}\nentities: {user: {key: user, table: user.parquet}}\n"
        "context: {user.past: list}\ncandidate: {ad: category, tags: list}\n"
        "model: {type: xdeepfm, mlp: [8]}\ntraining: {epochs: 1}"
    )
    where = ["--repository", tmp_path / "models"]

    assert peak_mb(*CLICKSCORE, "train", tmp_path / "e.yaml", "--force", *where)[0] < 1200
    score = ["score", "e", tmp_path / "log.csv", f"--table=user={tmp_path}/user.parquet", "--out", tmp_path / "s.csv"]
    assert peak_mb(*CLICKSCORE, *score, *where)[0] < 500
    assert len(pl.read_csv(tmp_path / "s.csv")) == rows


def test_a_parquet_file_is_not_held_whole(tmp_path):
    rows = pl.LazyFrame().select(a=pl.int_range(20_000_000) % 1000)
    rows.with_columns(pl.col("a").alias(name) for name in "bcdefgh").sink_parquet(tmp_path / "a.parquet")
    assert peak_mb(sys.executable, "-c", READ, tmp_path / "a.parquet")[0] < 500  # its values take 1,280


def test_too_wide_a_model_is_refused_before_the_log_is_opened(tmp_path):
    features = ", ".join(f"c{at}: category" for at in range(3000))
    (tmp_path / "e.yaml").write_text(
        f"name: e\ndata: {{train: absent.csv, label: y}}\ncandidate: {{{features}}}\nmodel: xdeepfm"
    )
    assert "raise training.max_memory_gb" in mistake("train", tmp_path / "e.yaml")
    assert "raise training.max_memory_gb" in mistake("compare", tmp_path / "e.yaml", "--out", tmp_path / "c.html")
    assert "no file matches" in mistake("train", tmp_path / "e.yaml", "--set", "training.max_memory_gb=100")
