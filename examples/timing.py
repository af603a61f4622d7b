"""Times a call on torch tensors, for the classics. `tilemm bench` does it with more care."""

import time

import torch


def milliseconds(call, repeats=5):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    call()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) * 1000 / repeats
