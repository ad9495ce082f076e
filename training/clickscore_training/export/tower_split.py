"""Split a slate graph in two: a tower that depends on a candidate alone, and a head for the rest."""

import onnx_ir as ir

from clickscore.encoding.encoder import Encoder
from clickscore.runtime.outputs import PROBABILITY
from clickscore_training.layers.towers import MIN_TOWER_SAVING, TOWER_OP_TYPE


def split_at_towers(model: ir.Model, encoder: Encoder) -> dict[str, ir.Model]:
    """Returns the `tower` and `head` graphs, split at the marks that `layers.towers` leaves. Changes `model`.

    A marked value that depends on the context stays in the head. If the others save too little, the result is empty.
    """
    graph = model.graph
    candidate_names = {spec.name for spec in encoder.graph_specs(["candidate"])}
    candidate_inputs = [value for value in graph.inputs if value.name in candidate_names]
    context_dependent = set(graph.inputs) - set(candidate_inputs)
    tower_outputs: list[ir.Value] = []
    saving = 0
    for node in list(graph):
        if not context_dependent.isdisjoint(node.inputs):
            context_dependent.update(node.outputs)
        if node.op_type == TOWER_OP_TYPE:
            tower_saving = node.attributes.pop("saving").as_int()
            node.domain, node.op_type = "", "Identity"
            if node.outputs[0] not in context_dependent:
                node.outputs[0].name = f"tower_{len(tower_outputs)}"
                tower_outputs.append(node.outputs[0])
                saving += tower_saving
    graph.opset_imports.pop("clickscore", None)
    if saving < MIN_TOWER_SAVING:
        return {}
    # Each graph's inputs and outputs. The head gives only the logits.
    logits = [value for value in graph.outputs if value.name != PROBABILITY]
    parts = {"tower": (candidate_inputs, tower_outputs), "head": ([*graph.inputs, *tower_outputs], logits)}
    return {
        role: ir.Model(ir.convenience.extract(graph, *ends), ir_version=model.ir_version)
        for role, ends in parts.items()
    }
