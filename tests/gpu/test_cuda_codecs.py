"""Compression of CUDA tensors: the kernels against the CPU's code, and where the messages go."""

import gpus
import numpy as np
import pytest
import torch
from arrays import counting

import bluefog.torch as bf
from bluefog._default_group import default_group
from bluefog._native import Codec
from bluefog.torch._tensors.adapter import TORCH
from bluefog.torch.compression import COMPRESSIONS
from operands import raises

pytestmark = pytest.mark.cuda
CODECS = {name: new().codec for name, new in COMPRESSIONS.items()}
CODECS["long_signs"] = lambda: Codec.sign(1024)
LENGTHS = 1, 7, 64, 65, 0, 1023, 1025, 20_011


def bucket(dtype, lengths=LENGTHS, salt=0):
    """Numbers of all sizes, with ties and zeros."""
    rng = np.random.default_rng(salt)
    rows = [rng.standard_normal(n).round(1) * 10.0 ** rng.integers(-6, 6, n) for n in lengths]
    return [torch.tensor(row).to(dtype) for row in rows]


class Side:
    """Runs a codec on the CPU, or on the GPU."""

    def __init__(self, codec, on_gpu):
        self.codec, self.on_gpu = codec, on_gpu

    def place(self, tensors):
        copies = [it.to(gpus.device() if self.on_gpu else "cpu", copy=True) for it in tensors]
        if self.on_gpu:
            return copies, TORCH.bucket_view(copies, 0)
        with gpus.not_posing():
            return copies, TORCH.bucket_view(copies, 0)

    def finish(self, operation):
        assert bool(operation) == self.on_gpu
        if operation:
            default_group().job.run(operation, None)

    def encode(self, tensors, seed=0):
        _, values = self.place(tensors)
        [message], view = self.place(
            [torch.zeros(self.codec.message_len(values), dtype=torch.uint8)]
        )
        self.finish(self.codec.encode(values, view, seed))
        return message.cpu()

    def add(self, tensors, terms, base=None):
        sums, view = self.place(tensors)
        terms = [(self.place([message])[1], weight) for message, weight in terms]
        self.finish(self.codec.add(view, terms, None if base is None else self.place([base])[1]))
        return torch.cat(sums).cpu()


def sides(codec):
    return Side(codec, False), Side(codec, True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", [*CODECS, "four_bits"])
def test_the_gpu_writes_and_reads_the_cpus_messages(name, dtype):
    (cpu, gpu), buckets = (
        sides(CODECS.get(name, Codec.four_bits)()),
        [bucket(dtype, salt=salt) for salt in range(4)],
    )
    messages = [cpu.encode(tensors) for tensors in buckets[:3]]
    # The two round at random, each with its own generator.
    assert name == "int8" or torch.equal(gpu.encode(buckets[0]), messages[0])
    for arguments in (
        ([(messages[0], 0.3), (messages[1], -1.7)], messages[2]),
        ([(messages[0], -1)],),
    ):
        assert torch.equal(gpu.add(buckets[3], *arguments), cpu.add(buckets[3], *arguments))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", CODECS)
def test_extreme_numbers_fare_as_on_the_cpu(name):
    rows = [3.4e38, -3.4e38, 7e4, -0.0, 1e-42], [np.inf, 1, -np.inf], [np.nan, 2], [0] * 70
    (cpu, gpu), tensors = sides(CODECS[name]()), [torch.tensor(row).float() for row in rows]
    zeros = list(map(torch.zeros_like, tensors))
    ours, theirs = (cpu.add(zeros, [(side.encode(tensors), 1)]) for side in (gpu, cpu))
    torch.testing.assert_close(ours, theirs, rtol=0.02 * (name == "int8"), atol=0, equal_nan=True)


@pytest.mark.ranks(1)
def test_int8_rounds_up_as_often_as_it_should():
    (cpu, gpu), x = sides(Codec.quantized(127)), torch.linspace(-1, 1, 1024).repeat(2)
    mean = torch.zeros_like(x)
    messages = [gpu.encode([x], seed) for seed in range(100)]
    assert torch.equal(messages[0][:4], cpu.encode([x])[:4])
    assert not torch.equal(*messages[0].chunk(2))
    mean = gpu.add([mean], [(message, 0.01) for message in messages])
    level = messages[0][:4].view(torch.float32)
    expected = x * level / (x[:1024].norm() / 127)
    assert (mean - expected).abs().max() < 0.25 * level
    assert (mean - expected).square().mean().sqrt() < 0.05 * level


@pytest.mark.thorough
@pytest.mark.ranks(1)
@pytest.mark.parametrize("fraction", [1e-6, 0.01, 1])
def test_top_k_cuts_a_large_tensor_as_the_cpu_does(fraction):
    (cpu, gpu), tensors = sides(Codec.top_k(fraction)), bucket(torch.float32, [(1 << 20) + 333, 9])
    assert torch.equal(message := gpu.encode(tensors), cpu.encode(tensors))
    assert torch.equal(gpu.add(tensors, [(message, -1)]), cpu.add(tensors, [(message, -1)]))


@pytest.mark.ranks(1)
def test_a_message_in_the_wrong_place_is_refused():
    (cpu, gpu), tensors = sides(codec := Codec.bfloat16()), [torch.ones(4)]
    values, message = gpu.place(tensors)[1], torch.zeros(9, dtype=torch.uint8, device=gpus.device())
    with raises(ValueError, "on another device"):
        codec.encode(values, cpu.place([message[:8]])[1], 0)
    with raises(ValueError, "aligned"):
        codec.encode(values, TORCH.bucket_view([message[1:]], 0), 0)
    with raises(ValueError, "has 9 bytes"):
        codec.encode(values, TORCH.bucket_view([message], 0), 0)


def trained(name, device):
    torch.manual_seed(bf.rank())
    model = torch.nn.Sequential(torch.nn.Linear(33, 33), torch.nn.Linear(33, 5))
    steps = [[torch.randn_like(p) for p in model.parameters()] for _ in range(4)]
    inner = torch.optim.SGD(model.to(device).parameters(), 0.125)
    options = {"compression": name} if name in COMPRESSIONS else {"algorithm": name}
    optimizer = bf.GossipOptimizer(inner, model, **{"algorithm": "adapt_then_combine"} | options)
    for gradients in steps:
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad = gradient.to(device)
        gpus.delay()
        optimizer.step()
    optimizer.synchronize()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["bfloat16", "sign", "top_k", "one_bit_gossip"])
@pytest.mark.parametrize("ranks_on_gpus", [(0, 1), (1,)], ids=["both", "one"])
def test_training_gives_what_it_gives_on_cpus(name, ranks_on_gpus):
    bf.allreduce(torch.ones(1, device=gpus.device()))
    with gpus.not_posing():
        expected = trained(name, "cpu")
        found = None if bf.rank() in ranks_on_gpus else trained(name, "cpu")
    torch.testing.assert_close(trained(name, gpus.device()) if found is None else found, expected)


@pytest.mark.stand_ins
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "share"), [("bfloat16", 0.5), ("int8", 0.251), ("sign", 0.047), ("top_k", 0.2)]
)
def test_only_the_message_travels_and_it_goes_by_nccl(name, share):
    model = torch.nn.Linear(128, 128)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="adapt_then_combine", compression=name)
    for _ in range(2):
        with counting() as counts:
            optimizer.step()
            optimizer.synchronize()
    assert counts["nccl_bytes_sent"] / (4 * 128 * 129) == pytest.approx(share, abs=0.001)
    assert counts["bytes_down"] == counts["pageable_copies"] == 0
    assert counts["bytes_up"] < 1024
