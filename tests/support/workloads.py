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
class EncodedRows:
    encoded: dict

    def __len__(self):
        return len(self.encoded["candidate"])

    def inputs(self, rows):
        return {name: ids[rows] for name, ids in self.encoded.items()}


@dataclass
class Workload:
    """By default the reference workload: 26 context and 13 candidate fields, all but the ids from Redis."""

    folder: Path
    model: dict
    users: int = 100_000
    ads: int = 20_000
    zipf: float = 1.0
    user_columns: int = 25
    ad_columns: int = 12
    user_x_ad: int = 0
    lists: int = 0  # of the ad's columns
    int8: bool = False
    extra_ids: int = 0  # in the vocabulary, beside the users

    def _columns(self, entity):
        """A third are numbers; the categories have from 3 to 10,000 values."""
        count = self.user_columns if entity == "user" else self.ad_columns
        kinds = ["number" if at % 3 == 2 else "category" for at in range(count)]
        kinds = ["list" if entity == "ad" and at >= count - self.lists else kind for at, kind in enumerate(kinds)]
        return {f"f{at}": (kind, _CARDINALITIES[at * 2 // 3 % 6]) for at, kind in enumerate(kinds)}

    @cached_property
    def tables(self):
        random, tables = np.random.default_rng(0), {}
        for entity, rows in (("user", self.users), ("ad", self.ads)):
            columns = {f"{entity}_id": np.arange(rows)}
            for name, (kind, size) in self._columns(entity).items():
                texts = pl.Series([f"v{value}" for value in range(size)])
                if kind == "number":
                    columns[name] = random.lognormal(3, 1, rows).round(2)
                elif kind == "category":
                    columns[name] = texts.gather(random.integers(size, size=rows))
                else:
                    columns[name] = [
                        ",".join(texts.gather(random.integers(size, size=1 + row % 8))) for row in range(rows)
                    ]
            for at in range(self.user_x_ad if entity == "user" else 0):
                seen = self._draw_ads(random, (rows, 20)).tolist()
                columns[f"map{at}"] = [json.dumps({ad: 1 + ad % 9 for ad in own}) for own in seen]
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
        for at in range(self.user_x_ad):
            sides["ad"][f"seen{at}"] = {"type": "number", "from": f"user.map{at}", "at": "ad_id", "default": 0}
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
            name: np.sort(np.fromiter(map(value_hash, own), np.uint64)) for name, own in self._known_values().items()
        }
        extra = np.random.default_rng(0).integers(2**64, size=self.extra_ids, dtype=np.uint64)
        hashes["user_id"] = np.sort(np.concatenate([hashes["user_id"], extra]))
        return Encoder(schema, hashes, dict.fromkeys(schema.features, _EDGES))

    def random_model(self, seed):
        """Scaled like a trained model, so that every part moves the score."""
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

    def columns_at(self, rows):
        """The features of the given rows of each entity's table."""
        return {
            column.name if column.name.endswith("_id") else f"{entity}.{column.name}": column.gather(rows[entity])
            for entity, table in self.tables.items()
            for column in table
        }

    def sample(self, rows=512, seed=0):
        random = np.random.default_rng(seed)
        columns = self.columns_at(
            {entity: random.integers(len(table), size=rows) for entity, table in self.tables.items()}
        )
        columns |= {f"seen{at}": pl.Series(np.arange(rows) % 9) for at in range(self.user_x_ad)}
        return Chunk(columns, "synthetic", np.arange(rows))

    def _reduction(self, model):
        """Each validation row counts as a click and as a non-click, weighted by the model's own score.

        That gives the AUC that endless labels would, where drawn ones would add noise as large as the limit.
        """
        calibration, valid = (
            self.encoder.encode_chunk(self.sample(rows, seed)) for rows, seed in [(2048, 1), (2000, 2)]
        )
        scores = probabilities(predict(model, EncodedRows(valid)))
        outcomes = Outcomes(np.repeat([True, False], len(scores)), np.concatenate([scores, 1 - scores]))
        return Quantization("int8", EncodedRows(calibration), EncodedRows(concat_batches([valid, valid])), outcomes)

    def bundle(self, seed=0):
        folder = self.folder / f"bundle-{seed}"
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            metrics = TrainingMetrics(valid={"auc": None}, test=None, click_rate={"mean": 0.1})
            facts = {"held": [], "trained_until": None, "coverage": {}}
            config = self.experiment.model_dump(mode="json")
            model = self.random_model(seed)
            write_bundle(
                model,
                self.encoder,
                self.sample(),
                folder,
                "",
                metrics,
                self._reduction(model) if self.int8 else None,
                config=config,
                **facts,
            )
        return folder

    @cached_property
    def repository(self):
        Repository(self.folder / "models").publish("bench", self.bundle())
        return self.folder / "models"

    @cached_property
    def usual_build(self):
        """The same weights exported by the definition, and the encoder as dicts."""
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
            own = {"name": name, "missing": field.missing, "unseen": field.unseen, "first": field.first_known}
            if name in known:
                rows = field.ids_of_hashes(np.fromiter(map(value_hash, known[name]), np.uint64))
                own["vocabulary"] = dict(zip(map(str, known[name]), rows.tolist(), strict=True))
            fields.append(own | {"edges": _EDGES, "map": field.feature.from_, "is_context": name in schema.context})
        (folder / "fields.json").write_text(json.dumps(fields))
        return folder

    def load_into(self, redis):
        redis.client.flushall()
        self.folder.mkdir(parents=True, exist_ok=True)
        for entity, table in self.tables.items():
            table.write_parquet(self.folder / f"{entity}.parquet")
            redis.load(entity, self.folder / f"{entity}.parquet", f"{entity}_id")

    def bodies(self, count, candidates=100, inline=False, seed=1, **more):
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
        return list(map(wire, self.bodies(count, **options)))
