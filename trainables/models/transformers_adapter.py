"""An adapter that runs a transformers backbone on real-valued tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainables.tasks.base import Layout


class TransformersModel(nn.Module):
    """The backbone, between a linear read-in and read-out."""

    def __init__(self, backbone: Any, layout: Layout) -> None:
        super().__init__()
        self.read_in = nn.Linear(layout.inputs, backbone.config.hidden_size)
        self.backbone = backbone
        self.read_out = nn.Linear(backbone.config.hidden_size, layout.outputs)
        self.stride = layout.stride

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.backbone(inputs_embeds=self.read_in(tokens)).last_hidden_state
        return self.read_out(hidden[:, :: self.stride])


def map_parameter_names(names: Iterable[str], backbone_layers: Mapping[str, str]) -> dict[str, str]:
    """Map `names` to `TransformersModel` state keys. In `backbone_layers`, # is the block index."""
    state_keys = {}
    for name in names:
        *block, layer, part = name.split(".")
        if layer in backbone_layers:
            layer = "backbone." + backbone_layers[layer].replace("#", "".join(block))
        state_keys[name] = f"{layer}.{part.replace('gain', 'weight')}"
    return state_keys
