"""The lookup of a model class by a grid's `model` setting."""

from trainables.models.backbone import list_backbone_types, make_backbone_class
from trainables.models.base import Model
from trainables.models.gpt2 import SIZES


def find_model_class(name: object) -> type[Model]:
    """Return a built-in model, a plug-in, or the backbone of a transformers model type."""
    try:
        return Model.find(name)
    except ValueError as error:
        if ":" in str(name):
            raise
        model_types = {key.replace("-", "_"): key for key in list_backbone_types()}
        model_type = model_types.get(str(name).strip().lower().replace("-", "_"))
        if model_type is None:
            hint = "or a transformers model type such as llama or gpt_neox"
            if str(name).lower() in SIZES:
                hint = f"or set `size: {name}`"
            raise ValueError(f"{error}, {hint}") from None
        return make_backbone_class(model_type)
