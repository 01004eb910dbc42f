"""Inputs of every layout, and what callers may do with results."""

import copy
import gc
import pickle

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import NUMPY, TORCH, default_matrix, each_library, each_size, mixed, raises, samples

#: Results of the second length live in recycled memory.
each_length = pytest.mark.parametrize("length", [6, 30_000])
VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1::3],
    "column": lambda x: x[:, 1],
    "offset": lambda x: x[1:],
    "element": lambda x: x[1, 2, ...],
}


def check_every_operation(lib, own, x, dtype="float64"):
    """`x` holds every rank's `own`."""
    bf, rank = lib.bf, lib.bf.rank()
    rows, peer = x.reshape(len(x), *(x.shape[1:] or (1,))), bf.size() - 1 - rank
    bf.set_machine_topology(bf.RingGraph(1))
    for name, arguments, expected in [
        ("neighbor_allreduce", (), mixed(default_matrix(), x)),
        ("hierarchical_neighbor_allreduce", (), x.mean(0)),
        ("pair_gossip", (peer,), (x[rank] + x[peer]) / 2),
        ("allreduce", (), x.mean(0)),
        ("broadcast", (0,), x[0]),
        ("allgather", (), np.concatenate(rows)),
        ("neighbor_allgather", (), np.concatenate([rows[0][:0], *rows[bf.in_neighbor_ranks()]])),
    ]:
        handle = getattr(bf, f"{name}_nonblocking")(own, *arguments)
        for result in (getattr(bf, name)(own, *arguments), bf.wait(handle)):
            lib.check(result, expected, dtype)
            assert not getattr(result, "requires_grad", False)
            result[...] = 99  # It is writable, and shares nothing with the input.
    np.testing.assert_array_equal(own.tolist(), x[rank])


@each_size
@each_library
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_and_written_by_index(lib, view):
    x = samples(5, 7)
    base, views = lib.tensor(x[bf.rank()]), np.stack([VIEWS[view](part) for part in x])
    check_every_operation(lib, VIEWS[view](base), views)
    for change, result in [
        (lib.bf.neighbor_allreduce_, mixed(default_matrix(), views)),
        (lambda own: bf.wait(lib.bf.allreduce_nonblocking_(own)), views.mean(0)),
        (lambda own: lib.bf.broadcast_(own, 0), views[0]),
    ]:
        base, expected = lib.tensor(x[bf.rank()]), x[bf.rank()].copy()
        own = VIEWS[view](base)
        assert change(own) is own
        VIEWS[view](expected)[...] = result
        lib.check(base, expected)


@pytest.mark.ranks(2, 3)
@each_library
def test_ranks_may_differ_in_layout(lib):
    x = samples(4, 4)
    own = lib.tensor(x[bf.rank()].T.copy()).T if bf.rank() == 1 else lib.tensor(x[bf.rank()])
    check_every_operation(lib, own, x)


def unaligned(values):
    shifted = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    shifted[:] = values
    return shifted


@pytest.mark.ranks(1, 3)
@each_length
def test_unusual_arrays(length):
    x = samples(length)
    own = x[bf.rank()]
    for unusual in [
        np.frombuffer(own.tobytes()),  # Read-only.
        own.astype(own.dtype.newbyteorder()),
        own[::-1].copy()[::-1],
        own.view(np.recarray),
        unaligned(own),
    ]:
        check_every_operation(NUMPY, unusual, x)
    check_every_operation(NUMPY, own[0], x[:, 0])
    check_every_operation(NUMPY, np.broadcast_to(own[0], 3), x[:, [0, 0, 0]])
    for writable in (own.astype(own.dtype.newbyteorder()), unaligned(own)):
        NUMPY.check(bf.allreduce_(writable), x.mean(0))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", ["U3", "S2", "M8[s]", "longdouble", "i2,>f8", "uint64"])
def test_arrays_of_any_plain_dtype_can_be_moved(dtype):
    x = np.arange(bf.size() * 2).astype(dtype).reshape(-1, 2)
    assert bf.broadcast(x[bf.rank()], 0).tolist() == x[0].tolist()
    assert bf.allgather(x[bf.rank()]).tolist() == x.ravel().tolist()


@pytest.mark.ranks(1, 3)
@each_length
def test_unusual_torch_tensors(length):
    import torch

    x = samples(length)
    own = TORCH.tensor(x[bf.rank()])
    with torch.inference_mode():
        inferred = own.clone()
        check_every_operation(TORCH, inferred, x)
    parameter = torch.nn.Parameter(own.clone())
    for unusual in (parameter, parameter * 1, inferred):
        check_every_operation(TORCH, unusual, x)
    check_every_operation(TORCH, own[0].expand(3), x[:, [0, 0, 0]])
    lazy = (own * 1j).conj()
    check_every_operation(TORCH, lazy, -1j * x, "complex128")
    check_every_operation(TORCH, lazy.imag, -x)
    with torch.device("meta"):  # Stands for a default device other than the tensor's.
        check_every_operation(TORCH, own, x)
    TORCH.check(TORCH.bf.allreduce_(lazy), -1j * x.mean(0), "complex128")
    TORCH.check(TORCH.bf.allreduce_(parameter), x.mean(0))
    TORCH.check(TORCH.bf.allreduce_(inferred[::2]), x.mean(0)[::2])


@pytest.mark.ranks(1, 2)
def test_torch_dtypes_that_numpy_lacks_can_be_moved():
    import torch

    x = torch.arange(bf.size() * 2.0).reshape(-1, 2)
    own = x[bf.rank()].to(torch.float8_e4m3fn)
    assert torch.equal(TORCH.bf.broadcast(own, 0).float(), x[0])
    assert torch.equal(TORCH.bf.allgather(own).float(), x.ravel())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("view", ["offset", "transposed"])
def test_autograd_notices_a_change_in_place(view):
    weight = TORCH.tensor(np.ones((3, 3))).requires_grad_()
    loss = (weight * weight).sum()
    TORCH.bf.neighbor_allreduce_(VIEWS[view](weight))
    with raises(RuntimeError, "modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
@each_library
@each_length
def test_results_may_be_kept_while_others_come_and_go(lib, length):
    kept = []
    for turn in range(12):
        own = lib.tensor(np.full(length, turn))
        results = lib.bf.neighbor_allreduce(own), lib.bf.allgather(own)
        kept += [(turn, result[1:4]) for result in results if turn % 3 == 0]
    bf.shutdown()
    bf.init()
    gc.collect()
    lib.check(lib.bf.allreduce(lib.tensor(np.full(length, -1))), np.full(length, -1))
    for turn, view in kept:
        lib.check(view, [turn] * 3)


@pytest.mark.ranks(2)
@each_length
@pytest.mark.parametrize("operation", ["allreduce", "neighbor_allgather"])
def test_torch_results_are_ordinary_tensors(length, operation):
    import torch

    expected = torch.arange(2.0 * length).reshape(2, -1)
    result = getattr(TORCH.bf, operation)(expected)
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result)), result.numpy()):
        np.testing.assert_array_equal(twin, expected)
    parameter = torch.nn.Parameter(torch.zeros(1))
    with torch.no_grad():
        parameter.set_(result)
    result.detach_().requires_grad_().sum().backward()
    assert torch.equal(result.grad, torch.ones_like(expected))
    del result
    getattr(TORCH.bf, operation)(-expected)
    assert torch.equal(parameter.share_memory_(), expected)


@pytest.mark.ranks(2)
@each_library
def test_an_input_may_be_dropped_while_in_flight(lib):
    x = samples(50_000)
    if bf.rank() == 1:
        bf.barrier()
    own = lib.tensor(x[bf.rank()])
    handle = lib.bf.neighbor_allreduce_nonblocking(own, name="late")
    if type(lib) is type(TORCH):
        with raises(RuntimeError, "not resizable"):
            own.resize_(10**6)
    if lib.name == "torch":
        own.data = lib.tensor([0])
    del own
    clutter = [lib.tensor(np.full(50_000, np.nan)) for _ in range(4)]
    if bf.rank() == 0:
        bf.barrier()
    lib.check(bf.wait(handle), x.mean(0))
    del clutter


@pytest.mark.ranks(1)
@pytest.mark.parametrize("shape", [(), (3, 1, 2), (5, 1, 7, 3_000)])
def test_the_short_cut_takes_plain_floats_and_nothing_else(shape):
    import torch

    from bluefog._default_group import default_group
    from bluefog.torch._tensors.adapter import TorchAdapter

    def result_for(tensor):
        operands = TorchAdapter.plain.operands(tensor, False, False, default_group().job)
        return operands and operands[1]

    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = torch.ones(shape, dtype=dtype, requires_grad=True)
        result = result_for(x)
        assert (result.shape, result.dtype, result.requires_grad) == (x.shape, dtype, False)
        assert result.is_contiguous()
    x, cut = torch.ones(4, 4), torch.ones(9)[5:]
    cut.untyped_storage().resize_(20)
    others = [x.T, x[:0], x.int(), x.cfloat(), x._neg_view(), x.to_sparse(), x.to("meta"), cut]
    assert [result_for(other) for other in others] == [None] * len(others)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["allreduce_", "neighbor_allreduce_"])
def test_autograd_notices_a_call_in_place(name):
    import torch

    x, weight = torch.full([3], float(bf.rank())), torch.ones(3, requires_grad=True)
    loss = (x * weight).sum()
    assert getattr(bf, name)(x) is x
    assert x.tolist() == [0.5] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
