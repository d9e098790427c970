"""The memory that one call takes, from the allocator's own log."""

import tracemalloc

import torch
from torch._C._profiler import _EventType


def _cuda_log(function):
    torch.cuda.memory._record_memory_history(
        "all", context=None, stacks="python", max_entries=10**6, clear_history=True
    )
    try:
        result = function()
        trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    finally:
        torch.cuda.memory._record_memory_history(None)
    del result
    signs = {"alloc": 1, "free_requested": -1}
    return [
        (each["addr"], signs[each["action"]] * each["size"]) for each in trace if each["action"] in signs
    ], (0, 0)


def _cpu_log(function):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # numpy's arrays, which torch does not see
        try:
            result = function()
            outside = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    del result
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:  # grows as it is walked
        events.extend(event.children)
    events = sorted((e for e in events if e.tag == _EventType.Allocation), key=lambda e: e.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in events], outside


def _replay(log, leaving_out=()):
    """The peak of (address, signed size) entries, and the positions of those never freed."""
    live, held, peak = {}, 0, 0
    for position, (address, size) in enumerate(log):
        if size > 0 and position not in leaving_out:
            live[address] = position
            held += size
            peak = max(peak, held)
        elif size < 0 and address in live:
            held -= log[live.pop(address)][1]
    return peak, set(live.values())


def measure_memory(function, device):
    """Bytes at the peak of a call: all that it allocates, and that without its results and gradients."""
    log, (kept_outside, outside) = (_cuda_log if device.type == "cuda" else _cpu_log)(function)
    peak, results = _replay(log)
    return {"peak": peak + outside, "activation": _replay(log, results)[0] + outside - kept_outside}
