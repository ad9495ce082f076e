"""History features against their definition, and the refresh against a whole recomputation."""

import json
import random
import sqlite3
import time
from contextlib import closing

import polars as pl
import pytest
import yaml

from clickscore.errors import InputError
from clickscore.experiment.settings import ExperimentData
from clickscore.history import rows as history_rows
from clickscore.history import spool
from clickscore.history.events import EventReader
from clickscore.history.layout import HistoryLayout
from clickscore.history.rows import with_history
from clickscore.tables.reader import open_table
from clickscore_service.stores.history_folder import FolderHistoryWriter
from tests.support import history_oracle as oracle
from tests.support.helpers import mistake, ok


def parse(content):
    return ExperimentData.parse({key: value for key, value in content.items() if key != "model"}, "ads.yaml")


EXPERIMENT = parse(oracle.experiment())


def use_batches_of(monkeypatch, size):
    """Make a few rows cross the bounds of batches and partitions."""
    for module in (spool, history_rows):
        monkeypatch.setattr(module, "BATCH_ROWS", size)


def computed(rows, log):
    (file,), log_files = open_table(oracle.frame(rows), []), open_table(oracle.frame(log), [])
    (chunks,) = with_history({file: file.chunks([])}, EXPERIMENT.features, EXPERIMENT.data, log_files, {}).values()
    return pl.concat(pl.DataFrame(chunk.columns) for chunk in chunks).to_dicts()


@pytest.mark.parametrize(("seed", "batch_rows"), [(0, 2**20), (1, 2**20), (2, 50)])
def test_each_rows_features_are_as_defined(monkeypatch, seed, batch_rows):
    use_batches_of(monkeypatch, batch_rows)
    log = oracle.random_rows(seed, 120)
    assert computed(log, log) == [oracle.values(row, log) for row in log]


def test_a_row_with_no_time_gets_the_history_at_the_logs_end():
    log = oracle.random_rows(3, 80)
    end = max(row["time"] for row in log) + 1e-6
    rows = [row | {"time": None} for row in log[:20]]
    expected = [oracle.values(row, log, end) for row in rows]
    assert computed(rows, log) == expected
    assert computed([{name: row[name] for name in row.keys() - {"time"}} for row in rows], log) == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_later_or_too_young_row_changes_a_rows_features(seed):
    draw = random.Random(seed)
    log = [row | {"weight": draw.random()} for row in oracle.random_rows(seed, 150)]
    now = oracle.START + draw.randrange(20, 90)
    first_unseen = now - oracle.DELAY - oracle.START
    rows = [row for row in log if row["time"] <= now]
    changed = [row for row in log if row["time"] < now - oracle.DELAY]
    for row in oracle.random_rows(100 + seed, draw.randrange(200), first_unseen, draw.choice([1, 50])):
        changed.insert(draw.randrange(len(changed) + 1), row)

    assert computed(rows, changed) == computed(rows, log)
    older = [row | {"click": 1 - row["click"]} if row["time"] < now - oracle.DELAY else row for row in log]
    assert computed(rows, older) != computed(rows, log)


def test_weights_too_large_to_sum_exactly_are_refused():
    log = [row | {"weight": 1e20} for row in oracle.random_rows(0, 10)]
    with pytest.raises(InputError, match="scale the weights down"):
        computed(log, log)


def test_a_row_from_a_wrong_clock_is_refused_and_a_log_in_local_time_is_not():
    now = round(time.time())
    log = [row | {"time": now + 750 - 300 * age} for age, row in enumerate(oracle.random_rows(0, 500))]
    assert len(computed(log[:1], log)) == 1
    log[7]["time"] = now + 8 * 3600
    with pytest.raises(InputError, match="4 of the log's rows are in the future"):
        computed(log[:1], log)


@pytest.mark.parametrize(
    ("column", "more", "is_map"),
    [
        ("user_id", {}, True),
        ("slot", {}, False),
        ("slot", {"history": {"user": "slot"}}, True),
        ("slot", {"entities": {"user": {"key": "slot"}}, "context": {"user.age": "number"}}, True),
        ("slot", {"entities": {"site": {"key": "slot"}}, "context": {"site.topic": "category"}}, False),
        ("user_id", {"context": {}}, True),
    ],
)
def test_only_a_users_counts_are_kept_as_a_bounded_map(column, more, is_map):
    candidate = {"ad": "category", "seen": {"type": "impressions", "by": [column, "ad"]}}
    schema = parse(oracle.experiment() | {"context": {column: "category"}, "candidate": candidate} | more).features
    assert bool(HistoryLayout(schema).tables[0].map_keys) == is_map


def test_a_log_with_no_keys_or_no_clicks_gives_missing_values_and_empty_lists():
    log = [row | {"user": None, "tags": None, "click": 0} for row in oracle.random_rows(0, 10)]
    assert computed(log, log) == [oracle.values(row, log) for row in log]


@pytest.mark.parametrize(
    ("side", "feature", "message"),
    [
        ("context", {"type": "click_rate", "by": "ad"}, "put it under candidate"),
        ("candidate", {"type": "click_rate", "by": "user"}, "put it under context"),
        ("candidate", {"type": "click_rate"}, "candidate.x.by: Field required"),
        ("candidate", {"type": "click_rate", "by": ["tags", "likes"]}, "may have one list"),
        ("candidate", {"type": "click_rate", "by": "ad_count"}, "'by' takes columns of the log"),
        ("candidate", {"type": "click_rate", "by": "click"}, "the label 'click' cannot"),
        ("candidate", {"type": "click_rate", "by": "ad", "window": "0s"}, "longer than 0"),
        ("candidate", {"type": "click_rate", "by": "ad", "window": "99999999999d"}, "at most 36500d"),
        ("candidate", {"type": "click_rate", "by": "ad", "of": "ad"}, "'of' goes with type: clicked"),
        ("candidate", {"type": "impressions", "by": "ad", "max_length": 3}, "'max_length' for clicked"),
        ("context", {"type": "clicked", "by": "user", "of": "tags"}, "must name a category feature"),
        ("context", {"type": "clickrate", "by": "user"}, "did you mean 'click_rate'"),
    ],
)
def test_a_mistaken_history_feature_is_named(side, feature, message):
    content = oracle.experiment()
    content[side] = content[side] | {"x": feature}
    with pytest.raises(InputError, match=message):
        parse(content)


def test_history_needs_a_time_and_a_number_needs_edges():
    content = oracle.experiment()
    with pytest.raises(InputError, match=r"set data\.time"):
        parse(content | {"data": {"train": "log.csv", "label": "click"}})
    with pytest.raises(InputError, match="'price' is a number"):
        parse(content | {"candidate": content["candidate"] | {"price": "number"}})


class Log:
    """A folder of log files, an experiment file, and two history folders: one refreshed in steps, one from nothing."""

    def __init__(self, folder):
        self.folder, self.parts, self.config = folder, folder / "log", folder / "ads.yaml"
        self.parts.mkdir()
        self.config.write_text(yaml.safe_dump(oracle.experiment("log")))

    def write(self, name, rows):
        frame = oracle.frame(rows)
        frame.write_csv(self.parts / name) if name.endswith(".csv") else frame.write_parquet(self.parts / name)

    def append(self, name, rows):
        with (self.parts / name).open("a") as file:
            file.write(oracle.frame(rows).write_csv(include_header=False))

    def refresh(self, out="history", *options):
        return ok("features", "refresh", self.config, "--out", self.folder / out, *options).out

    def stored(self, out="history"):
        with closing(sqlite3.connect(self.folder / out / "history.sqlite")) as database:
            markers = {name: json.loads(marker) for name, marker in database.execute("SELECT * FROM markers")}
            records = {name: dict(database.execute(f'SELECT * FROM "{name}"')) for name in markers}
        assert all(marker["records"] == len(records[name]) for name, marker in markers.items())
        return {(name, key): record for name, table in records.items() for key, record in table.items()}

    def check_step(self):
        """Refresh, and check that exactly the records that differ from a new computation's were written."""
        before, summary = self.stored(), self.refresh()
        self.refresh(fresh := f"fresh {random.random()}")
        after = self.stored()
        assert after == self.stored(fresh)
        num_changed = sum(before.get(key) != after.get(key) for key in before | after)
        assert f": {num_changed} records changed, of {len(after)}\n" in summary
        return num_changed


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path)
    log.write("a.csv", oracle.random_rows(0, 100, users=30, ads=20))
    log.refresh()
    return log


@pytest.fixture
def files_read(monkeypatch):
    """The number of rows that each reading of a log file gave."""
    counts, read = [], EventReader.impressions

    def counting(*arguments):
        frames = list(read(*arguments))
        counts.append(sum(map(len, frames)))
        return iter(frames)

    monkeypatch.setattr(EventReader, "impressions", counting)
    return counts


def test_a_refresh_follows_every_kind_of_change_and_reads_only_that(log, files_read):
    def rows(seed, count, first):
        return oracle.random_rows(seed, count, first, 10, users=30, ads=20)

    def step(rows_read):
        files_read.clear()
        num_changed = log.check_step()
        assert files_read[: len(files_read) - len(list(log.parts.iterdir()))] == rows_read
        return num_changed

    assert step([]) == 0
    log.write("b.parquet", rows(1, 5, 100))
    assert 0 < step([5]) < len(log.stored()) / 2
    log.append("a.csv", rows(2, 3, 50))  # late rows
    assert step([3])
    log.write("b.parquet", [row | {"click": 1} for row in rows(1, 5, 100)])  # late clicks
    assert step([5])
    log.write("c.parquet", rows(3, 1, 500))  # every window moves past all other rows
    assert step([1])
    (log.parts / "c.parquet").unlink()
    assert step([])
    log.write("a.csv", oracle.random_rows(0, 100, users=30, ads=20)[30:] + rows(4, 60, 0))  # longer, but not appended
    assert step([130])


def test_a_refresh_after_an_interrupted_or_a_failed_one_is_right(log, monkeypatch):
    log.write("b.csv", oracle.random_rows(1, 20, 100))
    write = FolderHistoryWriter.write

    def interrupted(*arguments):
        write(*arguments)
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(FolderHistoryWriter, "write", interrupted)
        assert "disk is full" in mistake("features", "refresh", log.config, "--out", log.folder / "history")
    (log.parts / "b.csv").unlink()
    log.refresh()
    log.refresh("fresh")
    assert log.stored() == log.stored("fresh")

    log.append("a.csv", [oracle.random_rows(2, 1)[0] | {"click": 7}])
    assert "a.csv, row 102" in mistake("features", "refresh", log.config, "--out", log.folder / "history")


def test_a_refresh_from_another_machine_makes_the_next_one_compare_everything(log):
    log.write("b.csv", oracle.random_rows(1, 20, 100))
    log.refresh("history", "--work", log.folder / "other machine")
    (log.parts / "b.csv").unlink()
    assert log.check_step()
