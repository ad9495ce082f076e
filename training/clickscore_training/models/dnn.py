"""An MLP on the flattened embeddings."""

from clickscore_training.layers.fields import Network, Shape
from clickscore_training.models.base import DeepSettings, Sum


class DNN(DeepSettings):
    def network(self, shape: Shape) -> Network:
        return Sum(mlp=self.build_mlp(shape.flat))
