"""xDeepFM (Lian et al., KDD 2018, arXiv 1803.05170): first-order weights + CIN + MLP."""

from typing import Literal, Self

from pydantic import model_validator
from torch import nn

from clickscore.encoding.encoder import Encoder
from clickscore_training.layers.base import FieldShape
from clickscore_training.layers.cin.costs import CINCosts
from clickscore_training.layers.cin.layer import CIN, ActivatedCIN
from clickscore_training.layers.embedding import FirstOrder
from clickscore_training.layers.footprint import Footprint
from clickscore_training.models.base import DeepConfig, Sum, Widths

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


class XDeepFMConfig(DeepConfig):
    """An empty `cin` or `mlp` leaves that part out."""

    size_settings = "cin, dim or mlp"

    first_order: bool = True
    cin: Widths = (32, 32, 32)
    cin_activation: Literal["relu", "tanh", "sigmoid"] | None = None
    mlp: Widths = (256, 128)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.first_order or self.cin or self.mlp):
            raise ValueError("xdeepfm needs at least one of first_order, cin and mlp")
        return self

    def network(self, shape: FieldShape) -> nn.Module:
        parts: dict[str, nn.Module] = {}
        if self.cin and self.cin_activation:
            parts["cin"] = ActivatedCIN(shape, self.cin, _ACTIVATIONS[self.cin_activation]())
        elif self.cin:
            parts["cin"] = CIN(shape, self.cin)
        if self.mlp or not self.cin:
            parts["mlp"] = self.build_mlp(shape.flat)
        return Sum(**parts)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        cin = CINCosts(shape, self.cin, bool(self.cin_activation)).footprint if self.cin else Footprint()
        return cin + self.mlp_footprint(shape.width)

    def wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        return {"first_order": FirstOrder(encoder)} if self.first_order else {}

    def body(self, encoder: Encoder) -> nn.Module:
        return super().body(encoder) if self.cin or self.mlp else Sum(**self.wide_parts(encoder))
