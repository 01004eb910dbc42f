"""Compares the bytes that the mixing kernel reads and writes in a second with a plain copy's."""

from functools import partial

import torch

from bluefog import _native
from bluefog._default_group import default_group
from bluefog._tensors.adapter import adapter_for
from gpu_rank import Bench, Row, Target, started

#: Bytes in a tensor. At 3 TB/s a call then takes 3 ms, so its latency hardly counts.
LARGEST, ON_CPU = 3 << 30, 16 << 20
WEIGHTS = (0.5, 0.3, 0.2)
TARGET = Target("85% of the copy's bandwidth", lambda _, row: row["mix"] >= 0.85 * row["copy"])


def measure(bench: Bench, size: int, dtype: torch.dtype, count: int) -> Row:
    weights = WEIGHTS[:count]
    output = torch.zeros(size // dtype.itemsize, dtype=dtype, device=bench.device)
    inputs = [torch.rand_like(output) for _ in weights]
    target, *views = (adapter_for(x).view(x, False) for x in (output, *inputs))
    terms, job = list(zip(views, weights, strict=True)), default_group().job

    def mix() -> None:
        job.run(_native.Operation.mix(terms, target), None)

    mix()
    for part in (slice(None, None, 1009), slice(-1009, None)):
        expected = torch.stack([w * x[part].float() for w, x in zip(weights, inputs, strict=True)])
        torch.testing.assert_close(output[part], expected.sum(0).to(dtype))
    copy = partial(output.copy_, inputs[0])
    times = bench.seconds({"mix": bench.blocking(mix), "copy": bench.blocking(copy)})
    return {"mix": (count + 1) * size / times["mix"] / 1e9, "copy": 2 * size / times["copy"] / 1e9}


if __name__ == "__main__":
    with started(__doc__) as (bench, _):
        size = ON_CPU if bench.on_cpu else min(LARGEST, torch.cuda.mem_get_info()[0] >> 23 << 20)
        cases = {
            f"{name}, {count} terms": partial(measure, bench, size, getattr(torch, name), count)
            for count in (2, 3)
            for name in ("float32", "bfloat16")
        }
        title = f"The mixing kernel on tensors of {size >> 20} MiB"
        bench.table(title, "GB/s read and written", cases, ("mix", "copy"), TARGET)
