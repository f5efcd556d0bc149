"""CUDA graphs, and timing with them. Nothing here needs Triton."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_CALLS_PER_REPLAY, _REPLAYS = 4, 12


@contextmanager
def forbid_host_sync(device: torch.device) -> Iterator[None]:
    """Make torch raise if the host waits for the GPU."""
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS retains a workspace for each stream."""
    return torch.cuda.Stream()


def capture_cuda_graph(function: Callable[[], object]) -> Callable[[], None]:
    """Run `function` once, capture it, and return a function that replays it."""
    # A host sync is harmless in the first call, but in a capture it can leave the device unusable.
    stream, graph = _get_capture_stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), forbid_host_sync(torch.device("cuda")):
            function()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph.replay


def measure_gpu_seconds(function: Callable[[], object]) -> float:
    """Return the device time of one call. The minimum excludes other processes' time slices."""

    def repeat() -> None:
        for _ in range(_CALLS_PER_REPLAY):
            function()

    replay = capture_cuda_graph(repeat)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    milliseconds = min(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return float(milliseconds) / 1000 / _CALLS_PER_REPLAY
