"""`clickscore init`."""

import numpy as np
import polars as pl
import pytest

from clickscore_training.config import read_experiment
from tests.support import shop
from tests.support.helpers import mistake, ok, train
from tests.support.processes import Server


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def types(features):
    return {name: feature.type for name, feature in features.items()}


def left_out(text):
    entries = [line.strip().removeprefix("# ") for line in text.splitlines() if line.startswith("  # ")]
    return {entry.partition(":")[0]: entry.rpartition("  # ")[2] for entry in entries}


def test_a_log_alone_gets_types_sides_a_time_and_reasons(tmp_path):
    random, rows = np.random.default_rng(0), 4000
    click = random.random(rows) < 0.2
    codes = random.choice(random.integers(10_000, 30_000, 300), rows)
    columns = {
        "row": random.permutation(rows) + 10**12,
        "when": [f"2024-03-{1 + at // 200:02} 10:{at % 60:02}" for at in range(rows)],
        "user_id": random.integers(300, size=rows),
        "device": random.choice(["phone", "tablet"], rows),
        "ad": random.integers(50, size=rows) + 7 * 10**15,
        "zip": random.choice(["01067", "10115", "80331"], rows),
        "x1": random.geometric(0.05, rows),
        "x2": random.normal(size=rows),
        "x3": codes,
        "late text": [*map(str, random.geometric(0.05, rows - 1)), "many"],
        "words": ["|".join(random.choice(list("abcde"), 1 + at % 3)) for at in range(rows)],
        "no": random.choice(["x", "y"], rows),
        'a: "b" #c\n': random.choice(["x", "y"], rows),
        "country": "DE",
        "slot": random.integers(1, 5, rows),
        "seconds_on_page": np.where(click, random.random(rows) + 1, 0),
        "z": click & (random.random(rows) < 0.05),
        "Clicked ": click,
    }
    pl.DataFrame(columns).write_parquet("my log.parquet")

    said = ok("init", "my log.parquet", "--label", "clicked").out

    experiment = read_experiment(tmp_path / "my_log.yaml")
    assert experiment.data.time == "when" and "clickscore train my_log.yaml" in said
    assert types(experiment.context) == {"user_id": "category", "device": "category"}
    categories = dict.fromkeys(["ad", "zip", "x3", "no", 'a: "b" #c'], "category")
    assert types(experiment.candidate) == categories | dict.fromkeys(["x1", "x2", "late text"], "number") | {
        "words": "list"
    }
    assert "row 4000, column 'late text': 'many' is not a number" in said
    reasons = left_out((tmp_path / "my_log.yaml").read_text())
    expected = {
        "row": "row id",
        "country": "same in every row",
        "slot": "position",
        "seconds_on_page": "AUC 1.00",
        "z": "label",
    }
    assert all(words in reasons[name] for name, words in expected.items()), reasons
    assert "exists already" in mistake("init", "my log.parquet", "--label", "clicked")

    text = (tmp_path / "my_log.yaml").read_text()
    (tmp_path / "my_log.yaml").write_text(text.replace("  # slot:", "  slot:").replace("  # when:", "  when:"))
    pl.DataFrame(columns).head(-1).write_parquet("my log.parquet")
    assert train("my_log.yaml", "models", "--set", "training.epochs=1").json["version"] == 1


def test_raw_files_become_a_served_model_with_no_edit(tmp_path, running):
    shop.write(tmp_path / "raw")
    clicks = shop.tables()["log"].group_by("ad_id").agg(rate=pl.col("click").mean())
    shop.tables()["ad"].join(clicks, "ad_id").write_csv("raw/ad.csv")
    shop.tables()["user"].rename({"user_id": "id"}).write_csv("raw/user.csv")
    tables = [part for entity in shop.KEYS for part in ("--table", f"{entity}=raw/{entity}.csv")]

    ok("init", "raw/log.csv", "--label", "click", *tables, "--out", "configs/shop.yaml")

    experiment, reasons = (
        read_experiment(tmp_path / "configs/shop.yaml"),
        left_out((tmp_path / "configs/shop.yaml").read_text()),
    )
    joins = {name: (entity.key, entity.table_key, entity.time) for name, entity in experiment.entities.items()}
    assert joins == {
        "user": ("user_id", "id", None),
        "ad": ("ad_id", None, None),
        "advertiser": ("ad.advertiser_id", None, None),
        "ad_live": ("ad_id", None, "updated_at"),
    }
    assert set(experiment.context) == {"user_id", "user.interest", "user.likes"}
    assert (
        types(experiment.candidate).items()
        >= {"ad.price": "number", "ad.tags": "list", "ad_live.views": "number"}.items()
    )
    assert "before the ad is shown" in reasons["device"] and "computed from this log" in reasons["ad.rate"]
    assert not train("configs/shop.yaml", "models").json["held"]
    reply = running(Server("models", *tables)).predict(
        {"model": "shop", "context": {"user_id": 3}, "candidates": [0, 1]}
    )
    assert reply.keys() == {"model", "version", "scores"} and reply["scores"][0] > reply["scores"][1]


def small_log(rows=3000):
    random = np.random.default_rng(0)
    tab, ad = random.integers(3, size=rows), random.integers(20, size=rows)
    columns = {"time": 1_700_000_000 + 600 * np.arange(rows), "ad_id": ad, "noise": random.integers(5, size=rows)}
    return pl.DataFrame(columns | {"tab": tab, "click": random.random(rows) < 0.1 + 0.2 * tab + ad / 100})


def test_undecided_columns_come_first_by_their_gain_and_can_be_enabled(tmp_path):
    late = pl.when("click").then(pl.col("time") + 5)
    small_log().with_columns(opened_at=late, blob=b"\xff").write_parquet("log.parquet")
    pl.DataFrame({"adid": range(20), "topic": ["a", "b"] * 10}).write_csv("ad.csv", include_header=False)
    command = ["init", "log.parquet", "--label", "click", "--table", "ad=ad.csv", "--table-columns", "ad=adid,topic"]

    said = ok(*command, "--out", "a.yaml").out

    name, gain = said.splitlines()[2].split()[:2]
    assert name == "tab" and float(gain) > 0.1 and "opened_at: gives away" in said and "blob: it holds binary" in said
    ok(*command, "--enable", "TAB", "--out", "b.yaml")
    assert list(read_experiment(tmp_path / "b.yaml").context) == ["tab"]
    assert train("b.yaml", "models", "--set", "model=lr", "--set", "training.epochs=1", "--force").json["joins"] == {
        "ad": 1
    }
    assert "did you mean 'tab'" in mistake(*command, "--enable", "tabs", "--out", "c.yaml")


@pytest.mark.parametrize("cell", [None, "soon", "0"])
def test_one_odd_time_is_named_and_the_column_stays_the_logs_time(tmp_path, cell):
    log = small_log().cast({"time": pl.String})
    log[1234, "time"] = cell
    log.write_csv("log.csv")
    assert "row 1236, column 'time'" in ok("init", "log.csv", "--label", "click", "--out", "a.yaml").out
    assert read_experiment(tmp_path / "a.yaml").data.time == "time"


def test_one_odd_cell_changes_no_type_and_what_follows_a_click_is_left_out(tmp_path):
    random, log = np.random.default_rng(1), small_log()
    columns = {
        "device": random.choice(["ios", "web", "tv"], 3000),
        "os": random.choice(["a", "b"], 3000),
        "age": random.integers(18, 70, 3000),
        "user_signup": 1_600_000_000 + random.integers(10**7, size=3000),
        "url": np.where(log["click"].to_numpy() & (random.random(3000) < 0.5), random.integers(40, size=3000), -1),
    }
    log = log.with_columns(**columns, time=pl.col("time") // 3600 * 3600)
    log = log.with_columns(pl.from_epoch("user_signup")).rename({"time": "logged"}).cast(pl.String)
    for name, cell in {"device": "ios,web", "os": '{"a":1}', "tab": "2.5", "age": "07", "logged": "0"}.items():
        log[1234, name] = cell
    log.write_csv("log.csv")

    said = ok("init", "log.csv", "--label", "click", "--out", "a.yaml").out

    context = read_experiment(tmp_path / "a.yaml").context
    assert types(context) == {"tab": "category", "device": "category", "os": "category", "age": "number"}
    assert "the log's time is logged" in said and "url: gives away the label" in said


def test_a_packed_time_is_offered_and_read_once_it_is_stated(tmp_path):
    packed = pl.from_epoch("time").dt.strftime("%y%m%d%H")
    small_log().with_columns(hour=packed).drop("time").write_csv("log.csv")
    command = ["init", "log.csv", "--label", "click"]
    assert "--time hour --time-format %y%m%d%H" in ok(*command, "--out", "a.yaml").out
    ok(*command, "--time", "hour", "--time-format", "%y%m%d%H", "--enable", "hour", "--out", "b.yaml")
    result = train("b.yaml", "models", "--set", "model=lr", "--set", "training.epochs=1", "--force").json
    assert result["trained_until"].startswith("2023-12-05T18")


def test_a_history_is_joined_on_its_start_without_what_closes_a_row_and_a_late_column_is_optional(tmp_path):
    (tmp_path / "log").mkdir()
    small_log().head(1000).drop("tab").write_csv("log/1.csv")
    small_log().tail(2000).write_csv("log/2.csv")
    rows = [
        row
        for ad in range(20)
        for row in [(ad, "2023-11-20", "2023-01-01", "N", ad % 3), (ad, "2099-01-01", "2023-11-20", "Y", ad % 4)]
    ]
    pl.DataFrame(rows, ["ad_id", "t1", "t0", "live", "topic"], orient="row").write_csv("ad.csv")

    ok("init", "log", "--label", "click", "--table", "ad=ad.csv", "--enable", "tab", "--out", "a.yaml")

    experiment = read_experiment(tmp_path / "a.yaml")
    assert experiment.entities["ad"].time == "t0" and list(experiment.candidate) == ["ad_id", "ad.topic"]
    assert experiment.context["tab"].optional
    assert (
        "train: 2,700 rows"
        in train("a.yaml", "models", "--set", "model=lr", "--set", "training.epochs=1", "--force").err
    )


def test_criteos_format_is_recognised_without_a_header(tmp_path):
    rows = ["\t".join([str(at % 2), "", *[str(at - 1)] * 12, *[f"{at % 3:08x}"] * 25, ""]) for at in range(50)]
    (tmp_path / "day_0").write_text("\n".join(rows))
    ok("init", "day_0", "--label", "label", "--out", "criteo.yaml")
    experiment = read_experiment(tmp_path / "criteo.yaml")
    assert (
        len(experiment.data.columns) == 40
        and list(types(experiment.candidate).values()) == ["number"] * 13 + ["category"] * 26
    )


@pytest.mark.parametrize(
    ("log", "table", "words"),
    [
        ("ad_id,clicks\n1,0\n", None, "no column 'click' (did you mean 'clicks'?)"),
        ("ad_id,click\n1,0\n2,0\n", None, "one class only"),
        ("ad_id,click\n1,0\n2,1\n3,2\n", None, "row 4, column 'click'"),
        ("ad_id,click\n", None, "no rows"),
        ("", None, "is empty"),
        ("ad_id,click\n1,0\n2,1\n", "ad_id,x\n1,a\n1,b\n", "row 2 and table.csv, row 3 have the same ad_id"),
        ("ad_id,click\n1,0\n2,1\n", "ad_id,x\n01,a\n02,b\n", "only 0.0% of the rows"),
        ("ad_id,click\n1,0\n2,1\n", "colour,x\n1,a\n2,b\n", "shares no column"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, log, table, words):
    (tmp_path / "log.csv").write_text(log)
    (tmp_path / "table.csv").write_text(table or "")
    options = ["--table", "ad=table.csv"] if table else []
    assert words in mistake("init", "log.csv", "--label", "click", *options, "--out", "e.yaml")
    assert not (tmp_path / "e.yaml").exists()
