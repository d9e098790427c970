"""Capturing a contender in a CUDA graph, without harm to later cases where that fails."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def _syncs_raise():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _record(function, calls, pool):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for _ in range(calls):
            function()
    finally:
        graph.capture_end()
    return graph


def capture(function, calls):
    """A graph of `calls` calls. The current stream must be a side stream that `function` has run on."""
    # Waiting for the device is the usual obstacle. Found in a rehearsal, it spoils no capture.
    with _syncs_raise():
        function()
    torch.cuda.synchronize()
    pool = torch.cuda.graph_pool_handle()
    try:
        return _record(function, calls, pool)
    except Exception:
        # A spoilt capture leaves the allocator and the random generator believing that it goes on.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        for _ in range(2):  # the first launch may only collect the error
            with contextlib.suppress(RuntimeError):
                _record(lambda: torch.zeros(1, device="cuda"), 1, torch.cuda.graph_pool_handle())
        raise


def time_on_device(function):
    """The device's seconds for the work that `function` queues."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # cycles: the host gets ahead, so that its launch is not timed
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
