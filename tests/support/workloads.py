"""Synthetic serving workloads: a model with random weights, its tables, and requests for it."""

import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import torch

from clickscore.bundle.metrics import TrainingMetrics
from clickscore.encoding.encoder import Encoder, concat_batches
from clickscore.registry.repository import Repository
from clickscore.runtime.session import probabilities
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import value_hash
from clickscore_training.config import Experiment
from clickscore_training.evaluation.metrics import Outcomes
from clickscore_training.evaluation.predict import predict, tensors
from clickscore_training.export.bundle import write_bundle
from clickscore_training.export.quantize import Quantization
from clickscore_training.layers.embedding import FieldEmbedding
from clickscore_training.models.base import ClickModel
from tests.support.definitions import Plain
from tests.support.generator import wire

PAPER_XDEEPFM = {"type": "xdeepfm", "dim": 10, "cin": [200, 200, 200], "mlp": [400, 400]}
SMALL_XDEEPFM = {"type": "xdeepfm", "dim": 10, "cin": [32, 32], "mlp": [128, 128]}
PAPER_FGCNN = {
    "type": "fgcnn",
    "dim": 20,
    "channels": [38, 40, 42, 44],
    "kernel": 9,
    "new_maps": 3,
    "mlp": [4096, 2048],
}

_CARDINALITIES = [3, 8, 30, 200, 1000, 10_000]
_EDGES = [round(float(edge), 3) + 0.0005 for edge in np.exp(np.linspace(0, 6, 15))]


@dataclass
class InMemoryRows:
    """Encoded inputs in memory, as a source of rows for `predict` and for quantization."""

    encoded: dict

    def __len__(self):
        return len(self.encoded["candidate"])

    def inputs(self, indices):
        return {name: ids[indices] for name, ids in self.encoded.items()}


@dataclass
class Workload:
    """A model, its entity tables and its requests, built on demand under `folder`.

    The default is the reference workload: 26 context and 13 candidate fields, all but the ids from Redis.
    """

    folder: Path
    model: dict
    users: int = 100_000
    ads: int = 20_000
    zipf: float = 1.0  # the skew of the ads' popularity in requests
    user_columns: int = 25
    ad_columns: int = 12
    user_x_ad: int = 0  # features that look the ad up in a map of the user's
    lists: int = 0  # of the ad's columns
    int8: bool = False
    extra_ids: int = 0  # in the vocabulary, beside the users

    def _columns(self, entity):
        """Returns an entity's columns as (type, cardinality). A third are numbers; others have 3 to 10,000 values."""
        count = self.user_columns if entity == "user" else self.ad_columns
        kinds = ["number" if index % 3 == 2 else "category" for index in range(count)]
        kinds = ["list" if entity == "ad" and index >= count - self.lists else kind for index, kind in enumerate(kinds)]
        return {f"f{index}": (kind, _CARDINALITIES[index * 2 // 3 % 6]) for index, kind in enumerate(kinds)}

    @cached_property
    def tables(self):
        random, tables = np.random.default_rng(0), {}
        for entity, num_rows in (("user", self.users), ("ad", self.ads)):
            columns = {f"{entity}_id": np.arange(num_rows)}
            for name, (kind, size) in self._columns(entity).items():
                texts = pl.Series([f"v{value}" for value in range(size)])
                if kind == "number":
                    columns[name] = random.lognormal(3, 1, num_rows).round(2)
                elif kind == "category":
                    columns[name] = texts.gather(random.integers(size, size=num_rows))
                else:
                    columns[name] = [
                        ",".join(texts.gather(random.integers(size, size=1 + row % 8))) for row in range(num_rows)
                    ]
            for index in range(self.user_x_ad if entity == "user" else 0):
                seen = self._draw_ads(random, (num_rows, 20)).tolist()
                columns[f"map{index}"] = [json.dumps({ad: 1 + ad % 9 for ad in user_ads}) for user_ads in seen]
            tables[entity] = pl.DataFrame(columns)
        return tables

    def _draw_ads(self, random, size):
        shares = 1 / np.arange(1, self.ads + 1) ** self.zipf
        return random.choice(self.ads, size, p=shares / shares.sum())

    @cached_property
    def experiment(self):
        sides = {
            entity: {f"{entity}_id": "category"}
            | {f"{entity}.{name}": kind for name, (kind, _) in self._columns(entity).items()}
            for entity in ("user", "ad")
        }
        for index in range(self.user_x_ad):
            sides["ad"][f"seen{index}"] = {"type": "number", "from": f"user.map{index}", "at": "ad_id", "default": 0}
        content = {"name": "bench", "data": {"train": "synthetic", "label": "click"}, "model": self.model}
        entities = {entity: {"key": f"{entity}_id"} for entity in sides}
        return Experiment.model_validate(
            content | {"entities": entities, "context": sides["user"], "candidate": sides["ad"]}
        )

    def _known_values(self):
        known = {"user_id": range(self.users), "ad_id": range(self.ads)}
        for entity in ("user", "ad"):
            for name, (kind, size) in self._columns(entity).items():
                if kind != "number":
                    known[f"{entity}.{name}"] = [f"v{value}" for value in range(size)]
        return known

    @cached_property
    def encoder(self):
        schema = self.experiment.features
        hashes = {
            name: np.sort(np.fromiter(map(value_hash, values), np.uint64))
            for name, values in self._known_values().items()
        }
        extra = np.random.default_rng(0).integers(2**64, size=self.extra_ids, dtype=np.uint64)
        hashes["user_id"] = np.sort(np.concatenate([hashes["user_id"], extra]))
        return Encoder(schema, hashes, dict.fromkeys(schema.features, _EDGES))

    def random_model(self, seed):
        """Returns a model with random weights, scaled like a trained one so that every part moves the score."""
        torch.manual_seed(seed)
        model = ClickModel(self.experiment.model, self.encoder).eval()
        for table in model.modules():
            if isinstance(table, FieldEmbedding):
                table.weight.data[1:].normal_(std=0.1)
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm1d):
                norm.weight.data.fill_(0.7)
        torch.optim.swa_utils.update_bn([tensors(self.encoder.encode_chunk(self.sample()), "cpu")], model)
        model.intercept.data.fill_(-2)
        return model

    def columns_at(self, indices):
        """Returns the feature columns for the given row indices of each entity's table."""
        return {
            column.name if column.name.endswith("_id") else f"{entity}.{column.name}": column.gather(indices[entity])
            for entity, table in self.tables.items()
            for column in table
        }

    def sample(self, rows=512, seed=0):
        """Returns raw rows that pair random users with random ads."""
        random = np.random.default_rng(seed)
        columns = self.columns_at(
            {entity: random.integers(len(table), size=rows) for entity, table in self.tables.items()}
        )
        columns |= {f"seen{index}": pl.Series(np.arange(rows) % 9) for index in range(self.user_x_ad)}
        return Chunk(columns, "synthetic", np.arange(rows))

    def _quantization(self, model):
        """Returns int8 settings whose validation rows each count as a click and a non-click, weighted by the score.

        That gives the AUC that endless labels would, where drawn ones would add noise as large as the limit.
        """
        calibration, valid = (
            self.encoder.encode_chunk(self.sample(num_rows, seed)) for num_rows, seed in [(2048, 1), (2000, 2)]
        )
        scores = probabilities(predict(model, InMemoryRows(valid)))
        outcomes = Outcomes(np.repeat([True, False], len(scores)), np.concatenate([scores, 1 - scores]))
        return Quantization("int8", InMemoryRows(calibration), InMemoryRows(concat_batches([valid, valid])), outcomes)

    def bundle(self, seed=0):
        """Returns the folder of a bundle of `random_model(seed)`, which the first call writes."""
        folder = self.folder / f"bundle-{seed}"
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            metrics = TrainingMetrics(valid={"auc": None}, test=None, click_rate={"mean": 0.1})
            config = self.experiment.model_dump(mode="json")
            model = self.random_model(seed)
            write_bundle(
                model,
                self.encoder,
                self.sample(),
                folder,
                "",
                metrics,
                self._quantization(model) if self.int8 else None,
                held=[],
                trained_until=None,
                config=config,
                coverage={},
            )
        return folder

    @cached_property
    def repository(self):
        """The path of a repository in which the bundle is published as `bench`."""
        Repository(self.folder / "models").publish("bench", self.bundle())
        return self.folder / "models"

    @cached_property
    def usual_build(self):
        """A folder for the baseline server: the same weights exported from the plain formula, and a JSON encoder."""
        (folder := self.folder / "usual").mkdir(parents=True)
        schema, known = self.experiment.features, self._known_values()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Plain(self.random_model(0), len(schema.context)).eval(),
                (torch.ones(5, len(schema.features), dtype=torch.int64),),
                folder / "model.onnx",
                input_names=["ids"],
                output_names=["logit"],
                dynamic_shapes=[{0: "rows"}],
                verbose=False,
            )
        fields = []
        for name, field in self.encoder.fields.items():
            entry = {"name": name, "missing": field.missing, "unseen": field.unseen, "first": field.first_known}
            if name in known:
                ids = field.ids_of_hashes(np.fromiter(map(value_hash, known[name]), np.uint64))
                entry["vocabulary"] = dict(zip(map(str, known[name]), ids.tolist(), strict=True))
            fields.append(entry | {"edges": _EDGES, "map": field.feature.from_, "is_context": name in schema.context})
        (folder / "fields.json").write_text(json.dumps(fields))
        return folder

    def load_into(self, redis):
        """Empties Redis, and loads the entity tables into it."""
        redis.client.flushall()
        self.folder.mkdir(parents=True, exist_ok=True)
        for entity, table in self.tables.items():
            table.write_parquet(self.folder / f"{entity}.parquet")
            redis.load(entity, self.folder / f"{entity}.parquet", f"{entity}_id")

    def bodies(self, count, candidates=100, inline=False, seed=1, **more):
        """Returns request bodies. With `inline`, candidates carry their features in place of a key alone."""
        random = np.random.default_rng(seed)
        slates = self._draw_ads(random, (count, candidates)).tolist()
        if inline:
            ads = self.tables["ad"].rename(lambda name: name if name == "ad_id" else f"ad.{name}").to_dicts()
            slates = [[ads[ad] for ad in slate] for slate in slates]
        users = random.integers(self.users, size=count).tolist()
        return [
            {"model": "bench", "context": {"user_id": user}, "candidates": slate} | more
            for user, slate in zip(users, slates, strict=True)
        ]

    def requests(self, count, **options):
        """Returns `bodies` as the bytes of HTTP requests."""
        return list(map(wire, self.bodies(count, **options)))
