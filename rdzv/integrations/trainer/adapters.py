"""What a run stores of a model from transformers or peft, and what it takes to load that."""

import json
import re
import sys
import warnings
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from rdzv.formats.weights_file import ADAPTER_CONFIG, ADAPTER_NAMES, GENERATION_CONFIG, MODEL_CONFIG

IN_A_LAYER = re.compile(r"\.\d+\.")


class Storing(NamedTuple):
    reloaded: list[str]  # as in `Settings.reloaded_weights`
    metadata: dict[str, str]


def is_peft(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapter_settings(model: Any) -> dict[str, Any]:
    config = model.active_peft_config.to_dict()
    return {key: sorted(value) if isinstance(value, set) else value for key, value in config.items()}


def storing(model: Any) -> Storing:
    if not is_peft(model):
        return Storing([], _configs(model) if isinstance(model, PreTrainedModel) else {})
    weights = {key: each for key, each in model.state_dict().items() if isinstance(each, Tensor)}
    with warnings.catch_warnings(action="ignore"):  # `save_model` gives them too
        adapter = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=model.active_adapter)
    keys = {_place(each): key for key, each in weights.items()}
    names = {name: keys.get(_place(each)) for name, each in adapter.items()}
    config = json.dumps(adapter_settings(model) | {"inference_mode": True}, indent=2, default=str)
    metadata = {ADAPTER_CONFIG: config, ADAPTER_NAMES: json.dumps(names)} if all(names.values()) else {}
    in_adapter = set(map(_place, adapter.values()))
    return Storing(
        _pretrained(model, {key: each for key, each in weights.items() if _place(each) not in in_adapter}), metadata
    )


def _configs(model: Any) -> dict[str, str]:
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    generating = {GENERATION_CONFIG: model.generation_config.to_json_string()} if model.can_generate() else {}
    return {MODEL_CONFIG: json.dumps(config, indent=2), **generating}


def _pretrained(model: Any, weights: dict[str, Tensor]) -> list[str]:
    """The layers and the embeddings. A new head is drawn at random in each process, even where it is frozen."""
    base = model.get_base_model()
    if not getattr(base, "name_or_path", ""):
        return []
    try:
        modules = [base.get_input_embeddings(), base.get_output_embeddings()]
    except NotImplementedError:
        modules = []
    embeddings = {_place(weight) for each in modules if (weight := getattr(each, "weight", None)) is not None}
    trained = {_place(each) for each in model.parameters() if each.requires_grad}
    return [
        key
        for key, each in weights.items()
        if (IN_A_LAYER.search(key) or _place(each) in embeddings) and _place(each) not in trained
    ]


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape
