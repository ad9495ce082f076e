"""The papers' models written plainly, on the weights of one of ours.

Tests use them as the oracle for the fast layers. Benchmarks export them as the usual implementation.
"""

import torch
from torch import nn
from torch.nn import functional

from clickscore_training.layers.cin.reference import reference_cin
from clickscore_training.layers.fgcnn import FeatureGeneration


def cin(layer, fields):
    """The paper's CIN on the weights of `layer`: (B, F, D) -> (B,)."""
    return reference_cin(layer.kernels, layer.outputs, fields)


def recombination_weights(layer: FeatureGeneration, dim):
    """Each round's recombination as one matrix, on maps that are flattened as (channel, position, coordinate)."""
    matrices = []
    for convolution, recombination in zip(layer.convolutions, layer.recombinations, strict=True):
        parts = [part for part in (recombination.dense.context, recombination.dense.candidate) if part is not None]
        whole = torch.cat([part.unflatten(1, (dim, -1, len(convolution.kernel))) for part in parts], dim=2)
        matrices.append(whole.permute(0, 3, 2, 1).flatten(1))
    return matrices


def generated_fields(layer: FeatureGeneration, fields, matrices):
    """FGCNN's new fields, by PyTorch's own convolution, batch norm and pooling: (B, F, D) -> (B, new fields, D)."""

    def batch_norm(values, norm):
        statistics = (None, None) if layer.training else (norm.running_mean, norm.running_var)
        return functional.batch_norm(values, *statistics, norm.weight, norm.bias, layer.training)

    maps, generated = fields[:, None], []
    for convolution, recombination, matrix in zip(layer.convolutions, layer.recombinations, matrices, strict=True):
        height = convolution.kernel.shape[2]
        padded = functional.pad(maps, (0, 0, (height - 1) // 2, height // 2))
        maps = batch_norm(functional.conv2d(padded, convolution.kernel[..., None]), convolution.norm).tanh()
        maps = functional.max_pool2d(maps, (convolution.pool, 1), ceil_mode=True)
        recombined = batch_norm(functional.linear(maps.flatten(1), matrix), recombination.norm).tanh()
        generated.append(recombined.unflatten(1, (-1, fields.shape[2])))
    return torch.cat(generated, dim=1)


class Plain(nn.Module):
    """xDeepFM or FGCNN on one matrix of ids, a column for each field, as trainers usually export them."""

    def __init__(self, model, context_fields):
        super().__init__()
        self.model, body = model, model.body["deep"]
        self.is_fgcnn = hasattr(body.fields, "generation")
        self.mlp = body.network.mlp if self.is_fgcnn else body.network["mlp"]
        first = self.mlp.first
        weights = [first.candidate] if first.context is None else [first.context, first.candidate]
        if self.is_fgcnn:  # reorder from [context | its pairs | the other fields | their pairs] to [fields | pairs]
            dim = body.fields.raw.weight.shape[1]
            flat = [context_fields * dim, first.candidate.shape[1] - body.network.products.widths[1]][-len(weights) :]
            weights = [weight[:, :n] for weight, n in zip(weights, flat, strict=True)] + [
                weight[:, n:] for weight, n in zip(weights, flat, strict=True)
            ]
            self.matrices = nn.ParameterList(
                weight.detach() for weight in recombination_weights(body.fields.generation, dim)
            )
            count = sum(flat) // dim
            later, earlier = torch.tril_indices(count, count, -1)
            self.register_buffer("pairs", later * count + earlier)
        self.register_buffer("first", torch.cat(weights, dim=1).detach())

    def forward(self, ids):
        body = self.model.body["deep"]
        if self.is_fgcnn:
            new = generated_fields(
                body.fields.generation, functional.embedding(ids, body.fields.for_generation.weight), self.matrices
            )
            fields = torch.cat([functional.embedding(ids, body.fields.raw.weight), new], dim=1)
            flat = torch.cat([fields.flatten(1), (fields @ fields.mT).flatten(1).index_select(1, self.pairs)], dim=1)
            logit = 0
        else:
            fields = functional.embedding(ids, body.fields.weight)
            flat = fields.flatten(1)
            logit = functional.embedding(ids, self.model.body["first_order"].weight).sum(dim=(1, 2))
            logit = logit + cin(body.network["cin"], fields)
        return logit + self.mlp.rest(functional.linear(flat, self.first, self.mlp.first.bias)) + self.model.intercept
