"""Weights, optimiser states and baseline predictions, as safetensors."""

import json
import zlib
from collections.abc import Mapping

import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from orchestrator.store.filesystem import Store
from orchestrator.store.layout import WEIGHTS, get_tensor_path
from trainables.training.state import Snapshot


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a CRC-32 of `tensors`. Safetensors has no checksum to detect a flipped bit."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def save_tensors(
    store: Store, name: str, tensors: Mapping[str, Tensor], is_durable: bool = True
) -> None:
    dense = {
        key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    store.write(
        name, safetensors.torch.save(dense, {"crc32": _compute_checksum(dense)}), is_durable
    )


def _parse_tensors(content: pa.Buffer) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(raw := bytes(content))
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    expected = header.get("__metadata__", {}).get("crc32")
    if expected is not None and expected != _compute_checksum(tensors):
        raise ValueError("checksum mismatch")
    return tensors


def load_tensors(store: Store, name: str) -> dict[str, Tensor]:
    return store.parse(name, _parse_tensors)


def save_snapshot(store: Store, cell_id: str, snapshot: Snapshot) -> None:
    save_tensors(store, get_tensor_path(WEIGHTS, cell_id), snapshot.to_state_dict())


def load_snapshot(store: Store, cell_id: str) -> Snapshot:
    return Snapshot.from_state_dict(load_tensors(store, get_tensor_path(WEIGHTS, cell_id)))
