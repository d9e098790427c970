"""What training asks of a GPU, with stand-ins for it."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from fastfm.train import learner


def test_fits_in_threads_take_turns_on_a_gpu(monkeypatch):
    events = []
    stream = SimpleNamespace(
        wait_stream=lambda _: events.append("begin"), synchronize=lambda: events.append("end")
    )
    monkeypatch.setattr(learner, "_side_stream", lambda device: stream)
    for name in ("current_stream", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)

    def fit(_):
        with learner._training_stream(torch.device("cuda", 0)):
            time.sleep(0.05)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, range(2)))
    assert events == ["begin", "end"] * 2


def test_the_loss_is_not_summed_in_float64_on_apples_gpus(monkeypatch):
    ids = SimpleNamespace(device=torch.device("mps"), is_cuda=False, is_cpu=False)
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda size, dtype, device: zeros(size, dtype=dtype))
    examples = SimpleNamespace(inputs=SimpleNamespace(ids=ids, offsets=None))
    assert learner.Stepper(None, examples, 4, 1).loss.dtype == torch.float32
