"""`iclsweep export`: writes a trained model to a directory that transformers can load."""

import json
import shutil
import tempfile
from pathlib import Path

import safetensors.torch

from orchestrator.errors import UsageError
from trainables.trained_model import TrainedModel

_README_TEMPLATE = """\
A model trained with iclsweep. `iclsweep.json` has its settings.

```python
from safetensors.torch import load_file
from torch.nn.functional import linear
from transformers import AutoModel

backbone = AutoModel.from_pretrained(directory{options}).eval()
io_weights = load_file(f"{{directory}}/read_in_out.safetensors")

def predict(tokens):  # (batch, up to {layout.length}, {layout.inputs})
    embedded = linear(tokens, io_weights["read_in.weight"], io_weights["read_in.bias"])
    hidden = backbone(inputs_embeds=embedded).last_hidden_state[:, ::{layout.stride}]
    return linear(hidden, io_weights["read_out.weight"], io_weights["read_out.bias"])
```
"""


def export_model(model: TrainedModel, directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UsageError(f"{directory} exists and is not an empty directory; choose another path")
    cell, layout = model.cell, model.cell.task.layout
    try:
        converted = cell.model.to_transformers(layout, model.weights)
    except NotImplementedError as error:
        raise UsageError(str(error)) from None
    io_weights = {k: v for k, v in converted.state_dict().items() if k.startswith("read_")}
    directory.mkdir(parents=True, exist_ok=True)
    # Safetensors gives its files the mode 0600, so they are copied, which applies the umask.
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging:
        converted.backbone.save_pretrained(staging)
        safetensors.torch.save_file(io_weights, Path(staging, "read_in_out.safetensors"))
        for path in Path(staging).iterdir():
            shutil.copyfile(path, directory / path.name)
    (directory / "iclsweep.json").write_text(json.dumps(cell.config, indent=1) + "\n")
    omits_pooler = getattr(converted.backbone, "pooler", True) is None
    options = ", add_pooling_layer=False" if omits_pooler else ""
    (directory / "README.md").write_text(_README_TEMPLATE.format(layout=layout, options=options))
