"""Measure the CPU time of one model-step of torch modules, alone and in the planner's packs."""

import statistics
import time

import torch
import typer
from torch import nn
from workloads import LINEAR, build_runs, choose_pack_size

from orchestrator.commands.console import print_table
from trainables.models.module import ModuleModel
from trainables.training.pack import Pack

SIZES = {
    "(8, 2, 2), d = 3, batch 16": {"m": 8, "l": 2, "d": 3, "batch_size": 16},
    "(16, 2, 2), d = 5, batch 16": {"m": 16, "l": 2, "d": 5, "batch_size": 16},
    "(16, 2, 2), d = 5, batch 64": {"m": 16, "l": 2, "d": 5},
    "(64, 3, 2), d = 10, batch 64": {"m": 64, "l": 3, "d": 10},
}


class Recurrent(nn.Module):
    def __init__(self, layers: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.layers, self.read_out = layers, nn.Linear(layers.hidden_size, outputs)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.read_out(self.layers(tokens)[0])


class Lstm(ModuleModel):
    def build(self, layout):
        return Recurrent(nn.LSTM(layout.inputs, self.m, self.l, batch_first=True), layout.outputs)


class Gru(ModuleModel):
    def build(self, layout):
        return Recurrent(nn.GRU(layout.inputs, self.m, self.l, batch_first=True), layout.outputs)


MODELS = {"llama": "llama", "gpt_neox": "gpt_neox", "LSTM": "__main__:Lstm", "GRU": "__main__:Gru"}


def measure_milliseconds(pack: Pack, seconds: float) -> float:
    start, step_count = time.process_time(), 0
    while (elapsed := time.process_time() - start) < seconds or not step_count:
        step_count += pack.train_chunk()
    return 1000 * elapsed / step_count / len(pack.runs)


def main(only: str = "", seconds: float = 0.2, rounds: int = 3) -> None:
    torch.set_num_threads(1)
    rows = []
    for name, model in ((name, model) for name, model in MODELS.items() if only in name):
        for size, sizes in SIZES.items():
            settings = LINEAR | sizes | {"model": model}
            alone = Pack(build_runs(settings, 1))
            packed = Pack(build_runs(settings, choose_pack_size(settings)))
            times = [
                [measure_milliseconds(p, seconds) for p in (alone, packed)]
                for _ in range(rounds + 1)
            ]
            alone_ms, packed_ms = map(statistics.median, zip(*times[1:], strict=True))
            is_vectorized = len(packed.runs) > 1 and packed.model.is_vectorized(packed.layout)
            method, speedup = "vmap" if is_vectorized else "loop", f"{alone_ms / packed_ms:.1f}x"
            rows.append([name, size, alone_ms, len(packed.runs), method, packed_ms, speedup])
    print_table(["model", "(m, l, h)", "alone ms", "pack", "method", "packed ms", "speedup"], rows)


if __name__ == "__main__":
    typer.run(main)
