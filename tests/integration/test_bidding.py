"""Served scores against known true probabilities, on a synthetic log with about 0.4% clicks."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

from clickscore.registry.repository import Repository
from clickscore.values.times import from_datetime
from clickscore_training.export.restore import restore
from tests.support.ad_world import DAY, KEYS, START, World, experiment, live_a_day
from tests.support.helpers import ok, train
from tests.support.processes import Server

pytestmark = pytest.mark.xdist_group("bidding")


def near(ratio, within=0.10):
    return pytest.approx(ratio, rel=within)


def tables(folder):
    paths = {entity: folder / (entity if entity == "ad_live" else f"{entity}.csv") for entity in KEYS}
    return [part for entity, path in paths.items() for part in ("--table", f"{entity}={path}")]


def configure(folder, **changes):
    (folder / "ads.yaml").write_text(experiment(**changes))
    return folder / "ads.yaml"


def edit_log(folder, change):
    for file in (folder / "log").iterdir():
        change(pl.read_parquet(file)).write_parquet(file)


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    folder, world = tmp_path_factory.mktemp("ads"), World(days=3)
    live_a_day(world, folder, 1, impressions=1_500_000)
    return folder, train(configure(folder), folder / "models").json


@pytest.fixture
def folder(first_day, tmp_path):
    """The first day's files, with version 1 trained on them."""
    return shutil.copytree(first_day[0], tmp_path / "ads")


@pytest.fixture
def world():
    return World(days=3)


@pytest.fixture
def served(running, folder, world):
    """Predicted over true clicks, from a server started now."""

    def start():
        server = running(Server(folder / "models", *tables(folder), "--timeout-ms", 20_000))

        def ratio(ads=None, **options):
            return world.served_over_true(server, "ads", world.live_ads(1) if ads is None else ads, **options)[0]

        ratio.server = server
        return ratio

    return start


def test_a_sampled_log_gives_true_probabilities_for_known_new_and_absent_keys(first_day, folder, world, served):
    for entity, table in world.tables(2).items():
        table.write_csv(folder / f"{entity}.csv")
    world.counters(START + 2 * DAY).filter(pl.col("ad_id") > world.live_ads(1).max()).write_csv(
        folder / "ad_live/new.csv"
    )
    users = pl.read_csv(folder / "user.csv")
    pl.concat([users, users.with_columns(pl.col("user_id") + 10**6)]).write_csv(folder / "user.csv")
    ratio = served()

    assert 0.003 < first_day[1]["valid"]["click_rate"] < 0.005
    assert ratio() == near(1)
    assert ratio(np.flatnonzero(world.launch_day == 2)) == near(1)
    assert ratio(as_user=lambda user: int(user) + 10**6) == near(1)
    assert ratio(as_user=lambda user: f"absent {user}") == near(1)
    assert ratio(as_ad=lambda ad: f"absent {ad}") == near(1)
    assert first_day[1]["joins"] == dict.fromkeys(KEYS, 1.0)


def test_an_ad_gets_no_credit_for_its_past_slots(folder, world, served):
    """A random half of the ads had the best slot nearly always, and the others hardly ever."""
    shown = world.impressions(START + DAY, DAY, 2_000_000)
    lucky = world.random.random(len(shown.ad)) < np.where(shown.ad % 2, 0.9, 0.1)
    shown.position = np.where(lucky, 1, 3)
    shown.click = world.random.random(len(lucky)) < world.probability(
        shown.user, shown.ad, shown.device, shown.position
    )
    shutil.rmtree(folder / "log")
    shown.log(world.random, 0.05).write_parquet(folder / "slots.parquet")
    train(
        configure(folder, data={"train": "slots.parquet"}),
        folder / "models",
        "--force",
        "--set",
        "candidate.ad_live.click_rate.buckets=[1]",
    )
    ratio, ads = served(), world.live_ads(1)
    assert ratio(ads[ads % 2 == 0]) == near(1) == ratio(ads[ads % 2 == 1])


@pytest.mark.parametrize("how", ["weights", "training samples too"])
def test_weights_and_sampling_in_training_are_corrected_inside_the_graph(first_day, folder, served, how):
    if how == "weights":
        edit_log(folder, lambda log: log.with_columns(w=pl.when(pl.col("click") == 1).then(3).otherwise(60)))
        changes = {"data": {"negative_rate": 1, "weight": "w"}}
    else:
        changes = {"training": {"negative_rate": 0.4}}
    result = train(configure(folder, **changes), folder / "models").json
    assert result["valid"]["click_rate"] == near(first_day[1]["valid"]["click_rate"], 1e-6)
    assert result["valid"]["log_loss"] == near(first_day[1]["valid"]["log_loss"], 0.01)
    assert served()() == near(1)


def test_a_drop_in_the_latest_rows_is_held_as_miscalibrated_or_followed_by_recalibration(folder, served):
    """Half the clicks of the last hours are missing, as if they had not arrived yet."""
    late = (pl.col("time") > START + 1.88 * DAY) & (pl.col("click") == 1) & (pl.col("user_id") % 2 == 0)
    edit_log(folder, lambda log: log.filter(~late))
    reasons = train(configure(folder), folder / "models", status=3).json["reasons"]
    assert "miscalibrated" in reasons[0] and "click rate jumped" in reasons[1]

    result = train(configure(folder, data={"label_delay": "3h"}), folder / "models").json
    assert result["trained_until"].startswith("2026-01-02T20:5") and served()() == near(1)

    result = train(configure(folder, training={"recalibrate": True}), folder / "models", "--force").json
    assert result["valid"]["predicted_over_observed"] == near(1, 1e-3) and served()() == near(0.5, 0.15)


def test_the_window_picks_rows_and_the_published_model_knows_the_validation_rows_ads(folder, world, served):
    """An ad that is clicked five times as often as others appears only in the last hour."""
    shown = world.impressions(START + 2 * DAY - 3600, 3600, 20_000)
    shown.click = world.random.random(len(shown.ad)) < 5 * shown.served_probability
    shown.log(world.random, 0.05).with_columns(ad_id=pl.lit(10**6, pl.Int64)).write_parquet(folder / "log/late.parquet")

    outcome = train(configure(folder, data={"window": "18h"}), folder / "models", "--force")

    assert "2026-01-02 05:59 to" in outcome.err or "2026-01-02 06:00 to" in outcome.err
    new_keys = outcome.json["valid"]["new_keys"]
    assert new_keys["rows"] > 1000 and new_keys["predicted_over_observed"] < 0.5, "figures come from before the refit"
    ratio = served()
    assert ratio(as_ad=lambda _: 10**6) > 3 * ratio(as_ad=lambda _: 10**6 + 1)
    until = Repository(folder / "models").manifest("ads", 2).trained_until
    assert from_datetime(until) // 10**6 >= shown.time.max() - 60
    assert ratio.server.metric("trained_until_timestamp_seconds") == until.timestamp()


def test_a_warm_start_grows_the_vocabulary_keeps_the_edges_and_remembers_absent_ads(folder, world, served):
    live_a_day(world, folder, 2)
    outcome = train(configure(folder, data={"window": "1d"}, training={"warm_start": True}), folder / "models")

    before, after = (restore(Repository(folder / "models"), "ads", version) for version in (1, 2))
    assert "starting from the weights of version 1" in outcome.err
    old, new = (each.encoder.fields for each in (before, after))
    assert set(old["ad_id"].hashes) < set(new["ad_id"].hashes)
    assert old["ad_live.click_rate"].edges == new["ad_live.click_rate"].edges
    for ad in np.flatnonzero(world.launch_day == -2)[:20].tolist():
        weights = [
            each.model.body.first_order.weight[each.encoder.fields["ad_id"].encode(ad)].item()
            for each in (before, after)
        ]
        assert weights[0] == weights[1] != 0
    assert served()(world.live_ads(2)) == near(1)


def test_a_version_that_lost_its_signal_is_held_until_promoted(folder, world, served):
    live_a_day(world, folder, 2)
    content = json.loads(experiment(data={"window": "1d"}))
    content |= {"entities": {}, "context": {"device": "category"}, "candidate": {"ad_id": {"min_count": 10**6}}}
    (folder / "blind.yaml").write_text(json.dumps(content))

    outcome = train(folder / "blind.yaml", folder / "models", status=3)

    assert outcome.json["held"] and "held: it is worse than the served version 1" in outcome.err
    server = served().server
    assert "worse than" in server.wait_for("ads", 2, "held")["reason"] and server.states("ads")[1]["state"] == "served"
    ok("models", "promote", "ads", 2, "--repository", folder / "models")
    server.wait_for("ads", 2)


def test_new_needs_and_leaked_columns_are_held_by_name_and_honest_columns_are_not(folder, world):
    log = pl.read_parquet(folder / "log/*.parquet")
    views = pl.when(pl.col("click") == 1).then(1).otherwise(20).sum()
    counted = log.group_by("ad_id").agg(clicks=pl.col("click").sum(), views=views)
    ads = pl.read_csv(folder / "ad.csv").join(counted, "ad_id", how="left", maintain_order="left")
    columns = {
        "ctr": (pl.col("clicks") / pl.col("views")).round(4),
        "smooth": (pl.col("clicks") + 2) / (pl.col("views") + 500),
        "popularity": pl.col("clicks").log1p(),
        "quality": world.quality[: len(ads)],
    }
    ads.with_columns(**columns, views=world.random.poisson(2500, len(ads))).write_csv(folder / "ad.csv")
    added = {f"ad.{name}": "number" for name in [*columns, "clicks", "views"]}

    config = configure(folder, candidate=added, training={"epochs": 1})
    reasons = train(config, folder / "models", status=3).json["reasons"]

    leaks = {reason.split("'")[1] for reason in reasons if "computed from this log's clicks" in reason}
    assert leaks == {"ad.ctr", "ad.smooth", "ad.popularity", "ad.clicks"}
    assert "it needs what the served version 1 does not" in reasons[-1] and "stored 'ad.quality'" in reasons[-1]


def test_a_model_worse_than_a_constant_is_held_unless_forced_and_hold_is_no_failure(tmp_path):
    random = np.random.default_rng(0)
    for split, sign in (("train", 1), ("valid", -1)):
        ad = random.integers(2, size=50_000)
        click = random.random(len(ad)) < 0.004 + sign * np.where(ad, 0.003, -0.003)
        pl.DataFrame({"ad": ad, "click": click}).write_csv(tmp_path / f"{split}.csv")
    (config := tmp_path / "e.yaml").write_text(
        "name: e\ndata: {train: train.csv, valid: valid.csv, label: click}\n"
        "candidate: {ad: category}\nmodel: {type: dnn, mlp: [8]}"
    )
    repository = tmp_path / "models"
    assert "worse than a constant" in train(config, repository, status=3).json["reasons"][0]
    assert train(config, repository, "--force", "--hold").json["held"]
    assert not train(config, repository, "--force").json["held"]
    states = [row["state"] for row in ok("models", "list", "--json", "--repository", repository).json]
    assert states == ["served", "held", "held"]
