"""CUDA graphs, and timing with them. Nothing here needs Triton."""

import functools
import itertools
import warnings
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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@functools.cache
def _get_capture_stream(stream_id: int) -> torch.cuda.Stream:
    """Return one stream for all graphs that are replayed on the stream `stream_id`.

    cuBLAS retains a workspace for each capturing stream, which concurrent graphs must not share.
    """
    return torch.cuda.Stream()


def capture_cuda_graph(function: Callable[[], object]) -> Callable[[], None]:
    """Run `function` once, capture it, and return a function that replays it."""
    current = torch.cuda.current_stream()
    stream, graph = _get_capture_stream(current.stream_id), torch.cuda.CUDAGraph()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            function()  # It may wait for the GPU: transformers does, except in a capture.
    finally:
        current.wait_stream(stream)
    # A wait in a capture can leave the device unusable, so torch must raise before it.
    with (
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        forbid_host_sync(torch.device("cuda")),
    ):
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
