"""xDeepFM (Lian et al., KDD 2018, arXiv 1803.05170). `layers.cin` derives its Compressed Interaction Network."""

from typing import Literal, Self

from pydantic import model_validator
from torch import nn

from clickscore.encoding.encoder import Encoder
from clickscore_training.layers.base import FieldShape
from clickscore_training.layers.cin.costs import CINCosts
from clickscore_training.layers.cin.layer import CIN, ActivatedCIN
from clickscore_training.layers.embedding import FirstOrder
from clickscore_training.layers.footprint import Footprint
from clickscore_training.models.base import DeepConfig, LogitSum, Widths

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


class XDeepFMConfig(DeepConfig):
    """xDeepFM: logit = first_order + CIN(e_1, ..., e_F) + MLP(x_0).

    An empty `cin` or `mlp` leaves that part out.
    """

    size_keys = "cin, dim or mlp"

    first_order: bool = True
    cin: Widths = (32, 32, 32)  # each layer's feature maps
    cin_activation: Literal["relu", "tanh", "sigmoid"] | None = None  # with one, no layers fold, so it is slower
    mlp: Widths = (256, 128)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if not (self.first_order or self.cin or self.mlp):
            raise ValueError("xdeepfm needs at least one of first_order, cin and mlp")
        return self

    def build_network(self, shape: FieldShape) -> nn.Module:
        parts: dict[str, nn.Module] = {}
        if self.cin and self.cin_activation:
            parts["cin"] = ActivatedCIN(shape, self.cin, _ACTIVATIONS[self.cin_activation]())
        elif self.cin:
            parts["cin"] = CIN(shape, self.cin)
        if self.mlp or not self.cin:
            parts["mlp"] = self.build_mlp(shape.side_widths)
        return LogitSum(**parts)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        cin = CINCosts(shape, self.cin, bool(self.cin_activation)).footprint if self.cin else Footprint()
        return cin + self.mlp_footprint(shape.width)

    def build_wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        return {"first_order": FirstOrder(encoder)} if self.first_order else {}

    def build_body(self, encoder: Encoder) -> nn.Module:
        return super().build_body(encoder) if self.cin or self.mlp else LogitSum(**self.build_wide_parts(encoder))
