"""xDeepFM (Lian et al., KDD 2018, arXiv 1803.05170): first-order weights + CIN + MLP."""

from clickscore_training.layers.cin import CIN
from clickscore_training.layers.fields import Network, Shape
from clickscore_training.models.base import DeepSettings, SomeWidths, Sum


class XDeepFM(DeepSettings):
    has_first_order = True

    cin: SomeWidths = (32, 32, 32)

    def network(self, shape: Shape) -> Network:
        return Sum(cin=CIN(shape, self.cin), mlp=self.build_mlp(shape.flat))
