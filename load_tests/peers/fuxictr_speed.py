"""Rows a second of FuxiCTR's training step on ready-encoded ids: fuxictr_speed.py IDS.npz MODEL_JSON SECONDS

Its package has the layers and the training step, but no model classes, so these wire them as the papers do.
"""

import json
import math
import sys
import time
from collections import OrderedDict
from itertools import count
from tempfile import mkdtemp

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.models import BaseModel
from torch import nn

BATCH_ROWS, WARM_UP_STEPS = 1024, 2


class XDeepFM(nn.Module):
    def __init__(self, features, model):
        super().__init__()
        self.embed, self.linear = layers.FeatureEmbedding(features, model["dim"]), layers.LogisticRegression(features)
        self.cin = layers.CompressedInteractionNet(features.num_fields, model["cin"])
        self.mlp = layers.MLP_Block(features.num_fields * model["dim"], model["mlp"], output_dim=1)

    def forward(self, ids):
        fields = self.embed(ids)
        return self.linear(ids) + self.cin(fields) + self.mlp(fields.flatten(1))


class FGCNN(nn.Module):
    """With batch norm in the convolutions only, as FuxiCTR's own has it."""

    def __init__(self, features, model):
        super().__init__()
        dim, kernel = model["dim"], model["kernel"]
        self.tables = nn.ModuleList(layers.FeatureEmbedding(features, dim) for _ in range(2))
        self.rounds, self.mixes = nn.ModuleList(), nn.ModuleList()
        height = fields = features.num_fields
        for before, maps in zip([1, *model["channels"]], model["channels"], strict=False):
            height = math.ceil(height / 2)
            convolution = nn.Conv2d(before, maps, (kernel, 1), padding=(kernel // 2, 0))
            self.rounds.append(
                nn.Sequential(convolution, nn.BatchNorm2d(maps), nn.Tanh(), nn.MaxPool2d((2, 1), ceil_mode=True))
            )
            self.mixes.append(nn.Linear(maps * height * dim, model["new_maps"] * height * dim))
            fields += model["new_maps"] * height
        self.products = layers.InnerProductInteraction(fields, output="inner_product")
        self.mlp = layers.MLP_Block(fields * dim + fields * (fields - 1) // 2, model["mlp"], output_dim=1)

    def forward(self, ids):
        parts, maps = [self.tables[0](ids)], self.tables[1](ids)[:, None]
        for convolve, mix in zip(self.rounds, self.mixes, strict=True):
            maps = convolve(maps)
            parts.append(mix(maps.flatten(1)).tanh().unflatten(1, (-1, maps.shape[3])))
        fields = torch.cat(parts, dim=1)
        return self.mlp(torch.cat([fields.flatten(1), self.products(fields)], dim=1))


class Trainer(BaseModel):
    def __init__(self, features, model):
        super().__init__(features, embedding_regularizer=1e-3, verbose=0, model_root=features.data_dir, metrics=[])
        self.network = {"xdeepfm": XDeepFM, "fgcnn": FGCNN}[model["type"]](features, model)
        self._max_gradient_norm = 10.0
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()

    def forward(self, inputs):
        return {"y_pred": self.output_activation(self.network(self.get_inputs(inputs)))}


def main(path, model, seconds):
    stored = np.load(path)
    columns = {f"f{at}": np.unique(column, return_inverse=True)[1] + 1 for at, column in enumerate(stored["ids"].T)}
    features = FeatureMap("bench", mkdtemp(dir=path.rpartition("/")[0]))
    features.features = OrderedDict(
        (name, {"type": "categorical", "source": "", "vocab_size": int(ids.max()) + 1, "padding_idx": 0})
        for name, ids in columns.items()
    )
    features.labels, features.num_fields = ["click"], len(columns)
    tensors = {
        name: torch.from_numpy(values) for name, values in (columns | {"click": stored["clicks"].astype(float)}).items()
    }
    trainer = Trainer(features, json.loads(model)).train()
    for step in count():
        if step == WARM_UP_STEPS:
            started = time.perf_counter()
        rows = torch.randint(len(stored["clicks"]), (BATCH_ROWS,))
        trainer.train_step({name: values[rows] for name, values in tensors.items()})
        if step > WARM_UP_STEPS and time.perf_counter() - started > float(seconds):
            print((step + 1 - WARM_UP_STEPS) * BATCH_ROWS / (time.perf_counter() - started))
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
