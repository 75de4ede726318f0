"""The baseline: the full network in torch, with a mask in place of smaller tensors."""

import torch
from torch.nn.utils import prune

from edge_sdk.engines.torch.network import Network
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import initial_model
from fedfit_core.model.slicing import tensor_index
from fedfit_core.model.tensors import Widths


def masked_network(spec: FederationSpec, widths: Widths) -> Network:
    network = Network(initial_model(spec.blueprint, seed=0))
    for tensor in spec.layout.tensors.values():
        if tensor.role == "weight":
            layer = network.layers[tensor.node]
            mask = torch.zeros_like(layer.get_parameter("weight"))
            mask[tensor_index(tensor, widths, spec.layout.widths)] = 1
            prune.custom_from_mask(layer, "weight", mask)  # type: ignore[no-untyped-call]
    return network
