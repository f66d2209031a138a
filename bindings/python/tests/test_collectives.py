"""Each call of torch.distributed, against what it must give."""

import functools
import itertools
import os
import resource
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import ranks
from torch.distributed import P2POp, ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.multiprocessing.reductions import StorageWeakRef

import tutti

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZE = 3
ALL = range(SIZE)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def strided(tensor):
    """Returns the same values with gaps between them, and the axes in the other order."""
    axes = list(reversed(range(tensor.dim())))
    return tensor.new_zeros((*tensor.permute(axes).shape, 2))[..., 0].permute(axes).copy_(tensor)


def check_collectives(rank, device, lay, call):
    def of(rank, rows=6):
        return lay(torch.arange(rows * 2.0, device=device).view(rows, 2) + 100 * rank)

    def blank(rows=6):
        return of(-1, rows)

    block, everyone = slice(2 * rank, 2 * rank + 2), [of(r) for r in ALL]
    call(dist.all_reduce, x := of(rank))
    same(x, 3 * of(1))
    call(dist.broadcast, x := of(rank), src=2)
    same(x, of(2))
    call(dist.reduce, x := of(rank), dst=1, op=ReduceOp.MAX)
    same(x, of(2 if rank == 1 else rank))
    call(dist.all_gather, xs := [blank() for _ in ALL], of(rank))
    same(xs, everyone)
    call(dist.all_gather, xs := [blank(r) for r in ALL], of(rank, rank))
    same(xs, [of(r, r) for r in ALL])
    call(dist.all_gather_into_tensor, x := blank(18), of(rank))
    same(x, torch.cat(everyone))
    call(dist.reduce_scatter_tensor, x := blank(2), of(rank), op=ReduceOp.AVG)
    same(x, of(1)[block])
    call(dist.reduce_scatter, x := blank(2), list(of(rank).chunk(SIZE)))
    same(x, 3 * of(1)[block])
    call(dist.reduce_scatter, x := blank(rank), [of(rank, r) for r in ALL])
    same(x, 3 * of(1, rank))
    call(dist.gather, of(rank), xs := [blank() for _ in ALL] if rank == 1 else None, dst=1)
    same(xs, everyone if rank == 1 else None)
    call(dist.scatter, x := blank(), everyone if rank == 2 else None, src=2)
    same(x, of(rank))
    call(dist.all_to_all_single, x := blank(), of(rank))
    same(x, torch.cat([tensor[block] for tensor in everyone]))
    call(dist.all_to_all_single, x := blank(3 * rank), of(rank, 3), [rank] * SIZE, list(ALL))
    same(x, torch.cat([of(r, 3).split(list(ALL))[rank] for r in ALL]))
    call(dist.all_to_all, xs := [blank(r + rank) for r in ALL], [of(rank, r + rank) for r in ALL])
    same(xs, [of(r, r + rank) for r in ALL])
    call(dist.all_reduce_coalesced, xs := [of(rank), of(rank, 1), of(rank, 3)])
    same(xs, [3 * of(1), 3 * of(1, 1), 3 * of(1, 3)])
    call(dist.all_gather_coalesced, xs := [[blank(), blank(1)] for _ in ALL], [of(rank), of(rank, 1)])
    same(xs, [[of(r), of(r, 1)] for r in ALL])
    call(dist.barrier)


@ranks(SIZE)
def test_collectives(rank, device):
    def blocking(function, *args, **options):
        assert function(*args, **options) is None

    def waited(function, *args, **options):
        function(*args, **options, async_op=True).wait()

    for lay, call in itertools.product((torch.clone, strided), (blocking, waited)):
        check_collectives(rank, device, lay, call)


@ranks(SIZE)
def test_dtypes_and_reductions(rank, device):
    values = torch.tensor([[1, 2, 3, 0], [2, 1, 3, 0], [3, 3, 0, 0]], device=device)
    a, b, c = values
    wanted = {ReduceOp.SUM: a + b + c, ReduceOp.PRODUCT: a * b * c, ReduceOp.AVG: (a + b + c) // 3}
    wanted |= {ReduceOp.MIN: values.amin(0), ReduceOp.MAX: values.amax(0)}
    bitwise = {ReduceOp.BAND: a & b & c, ReduceOp.BOR: a | b | c, ReduceOp.BXOR: a ^ b ^ c}
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64]
    floats = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [*itertools.product(integers + floats, wanted), *itertools.product(integers, bitwise)]
    cases += itertools.product([torch.bool], wanted.keys() - {ReduceOp.AVG})
    cases += itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM])
    for dtype, op in sorted(cases, key=str):
        dist.all_reduce(x := values[rank].to(dtype, copy=True), op)
        assert x.tolist() == (wanted | bitwise)[op].tolist() or dtype == torch.bool, (dtype, op)
        assert x.bool().tolist() == (wanted | bitwise)[op].bool().tolist()

    for factor in (rank + 1.0, torch.tensor([rank + 1.0], device=device)):
        dist.all_reduce(x := values[rank].float(), dist._make_nccl_premul_sum(factor))
        same(x, (a + 2 * b + 3 * c).float())
    for dtype in (torch.uint16, torch.float8_e4m3fnuz, torch.complex64):
        dist.all_gather_into_tensor(x := torch.zeros_like(values).to(dtype), values[rank].to(dtype))
        assert x.tolist() == values.tolist()


@ranks(SIZE)
def test_unusual_tensors(rank, device):
    images = torch.arange(24.0, device=device).view(1, 2, 3, 4)
    dist.all_reduce(x := images.clone(memory_format=torch.channels_last if rank else torch.contiguous_format))
    same(x, 3 * images)
    dist.all_reduce(x := torch.tensor(rank, device=device))
    assert x.item() == 3
    dist.all_reduce(torch.empty(0, 5, device=device))
    dist.all_reduce(x := torch.nn.Parameter(strided(images)))
    same(x.data, 3 * images)
    dist.all_gather_into_tensor(
        x := torch.empty(3, 2, device=device), torch.tensor(rank + 0.0, device=device).expand(2)
    )
    assert x.tolist() == [[0, 0], [1, 1], [2, 2]]
    dist.all_reduce(x := torch.tensor([1j], device=device).conj().imag if rank else torch.ones(1, device=device))
    assert x.item() == -1
    with torch.inference_mode():
        work = dist.all_reduce(x := strided(images), async_op=True)
    work.wait()
    same(x, 3 * images)

    whole = torch.zeros(SIZE, 2, device=device)
    dist.all_gather_into_tensor(whole, whole[rank].fill_(rank))
    dist.reduce_scatter_tensor(whole[rank], whole)
    assert whole[rank].tolist() == [3 * rank] * 2

    dist.all_gather_into_tensor(whole, whole[0].fill_(rank))
    dist.reduce_scatter_tensor(whole[0], whole)
    assert whole[0].tolist() == [3 * rank] * 2
    dist.all_reduce(x := torch.ones(2, device=device).expand(4, 2))
    assert x.tolist() == [[3, 3]] * 4

    dense = torch.zeros(5, 2, device=device)
    dense[:rank] = 1
    dist.all_reduce(x := dense.to_sparse(1))
    assert x.to_dense()[:, 0].tolist() == [2, 1, 0, 0, 0]


@ranks(SIZE)
def test_messages(rank, device):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE

    def of(number):
        return torch.full((300, 1000), number, device=device)

    got = [strided(of(-1)), of(-1), of(-1)]
    works = [dist.isend(of(10 * rank + i), after) for i in range(3)] + [dist.irecv(x, before) for x in got]
    for work in reversed(works):
        work.wait()
    same(got, [of(10 * before + i) for i in range(3)])

    batch = [P2POp(dist.isend, strided(of(rank)), peer) for peer in (after, before)]
    batch += [P2POp(dist.irecv, x, peer) for x, peer in zip(got, (after, before), strict=False)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(got[:2], [of(after), of(before)])


@ranks(2)
def test_two_receives_into_one_tensor(rank, device):
    room = torch.zeros(5, device=device)
    if rank == 0:
        batch = [dist.P2POp(dist.irecv, room, 1) for _ in range(2)]
    else:
        batch = [dist.P2POp(dist.isend, room + value, 0) for value in (1, 2)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert room.tolist() == [2 - 2 * rank] * 5


@ranks(SIZE)
def test_tags_and_any_source(rank):
    x = torch.zeros(100_000)
    if rank > 0:
        first = dist.isend(x + rank, 0, tag=1)
        dist.send(x - rank, 0, tag=2)
        first.wait()
        (named := dist.irecv(x, 0)).wait()
        assert named._source_rank() == 0
        return
    for tag, sign in ((2, -1), (1, 1)):
        assert {(dist.recv(x, tag=tag), sign * x[-1].item()) for _ in range(2)} == {(1, 1), (2, 2)}
    for peer in (1, 2):
        dist.send(x, peer)


@ranks(2)
def test_a_named_receive_comes_after_one_from_any_source(rank):
    first, second, third = got = torch.zeros(3, 1)
    works = [dist.irecv(first), dist.irecv(second, 1), dist.irecv(third)] if rank == 0 else []
    dist.barrier()
    works += [dist.isend(torch.tensor([value]), 0) for value in (1.0, 2.0, 3.0) if rank == 1]
    for work in works:
        work.wait()
    assert rank == 1 or got.flatten().tolist() == [1, 2, 3]


@ranks(2)
def test_calls_are_made_after_a_batch_that_raised(rank):
    x = torch.tensor([float(rank)])
    with pytest.raises(TypeError):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1 - rank, tag=tag) for tag in (0, 2**40)])
    dist.recv(x, 0) if rank else dist.send(x + 7, 1)
    dist.all_reduce(x)
    assert x.item() == 7


@ranks(2)
def test_futures_of_many_tags_keep_few_threads(rank):
    before = len(os.listdir("/proc/self/task"))
    for tag in range(100):
        future = dist.irecv(torch.ones(2), 1 - rank, tag=tag).get_future()
        dist.barrier()
        dist.send(torch.ones(2), 1 - rank, tag=tag)
        future.wait()
    assert len(os.listdir("/proc/self/task")) < before + 40


@ranks(2)
def test_a_receive_that_is_under_way_outlasts_its_group(rank):
    x = torch.full((1 << 24,), float(rank))
    if rank == 1:
        sending = dist.isend(x, 0)
        dist.barrier()
        sending.wait()
    else:
        dist.barrier()
        dist.irecv(x, 1)
        dist.destroy_process_group()
        assert x[-1] == 1


@ranks(SIZE)
def test_objects(rank):
    dist.all_gather_object(got := [None] * SIZE, {"rank": "x" * rank})
    assert got == [{"rank": "x" * r} for r in ALL]
    dist.broadcast_object_list(got := [rank, str(rank)], src=1)
    assert got == [1, "1"]
    dist.gather_object([rank] * rank, got := [None] * SIZE if rank == 2 else None, dst=2)
    assert got == ([[], [1], [2, 2]] if rank == 2 else None)
    dist.scatter_object_list(got := [None], ["a", "bb", "ccc"] if rank == 0 else None)
    assert len(got[0]) == rank + 1
    if rank == 0:
        dist.send_object_list([b"note"], dst=1)
    if rank == 1:
        assert dist.recv_object_list(got, src=0) == 0 and got == [b"note"]


@ranks(SIZE)
def test_work(rank, device):
    tensors = [torch.full((1000,), float(i), device=device) for i in range(20)]
    works = [dist.all_reduce(x, async_op=True) for x in tensors]
    dist.all_reduce(tensors[3])  # a blocking call comes after those before it
    same(works[7].get_future().then(lambda future: future.value()[0] + 1).wait(), tensors[0] + 22)
    assert works[-1].wait(timedelta(minutes=3)) and works[-1].is_completed() and works[-1].result()[0] is tensors[-1]
    assert [x[0].item() for x in tensors[2:5]] == [6, 27, 12]

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(tensors[1], async_op=True).get_future().then(again).wait()[0].item() == 27

    world, x = dist.group.WORLD, torch.arange(3.0, device=device)
    same(functional.all_reduce(x, "sum", world).wait(), 3 * x)
    same(functional.all_gather_tensor(x, 0, world).wait(), x.repeat(SIZE))
    same(functional.reduce_scatter_tensor(x, "sum", 0, world).wait(), 3 * x[rank : rank + 1])
    same(functional.all_to_all_single(x, None, None, world).wait(), x[rank].repeat(SIZE))
    same(functional.broadcast(x + rank, 1, world).wait(), x + 1)
    dist.all_reduce(late := functional.all_reduce(x, "sum", world))
    same(late + 0, 9 * x)


@ranks(SIZE)
def test_short_forms(rank, device):
    group, limit, everyone = dist.group.WORLD, timedelta(minutes=3), [0, 1, 2]

    def of(*values):
        return [torch.tensor([value], device=device) for value in values]

    def check(work, tensors, want):
        work.block_current_stream()
        assert [tensor.item() for tensor in tensors] == want

    check(group.allreduce(x := of(rank)[0]), [x], [3])
    check(group.allreduce(x := of(rank)[0], op=ReduceOp.MAX, timeout=limit), [x], [2])
    check(group.allreduce(xs := of(rank + 1), ReduceOp(ReduceOp.PRODUCT)), xs, [6])
    check(group.broadcast(x := of(rank)[0], root=1), [x], [1])
    check(group.reduce(x := of(rank)[0], 1, ReduceOp.MAX, limit), [x], [2 if rank == 1 else rank])
    check(group.allgather(xs := of(9, 9, 9), of(rank)[0]), xs, everyone)
    check(group.gather(xs := of(9, 9, 9) if rank == 2 else [], of(rank)[0], 2), xs, everyone[: len(xs)])
    check(group.scatter(x := of(9)[0], of(*everyone) if rank == 1 else [], root=1), [x], [rank])
    check(group.reduce_scatter(x := of(9)[0], of(rank, 5, -rank), op=ReduceOp.MIN), [x], [[0, 5, -2][rank]])
    assert group.barrier(timeout=limit).wait()


@ranks(SIZE)
def test_a_later_call_completes_those_that_nobody_waits_for(rank):
    def asynchronous_barrier():
        dist.barrier(async_op=True).wait()

    for later in (dist.barrier, asynchronous_barrier, lambda: dist.all_reduce(torch.ones(1))):
        dist.all_gather(xs := [torch.zeros(1) for _ in ALL], torch.ones(1), async_op=True)
        dist.all_reduce(x := strided(torch.ones(2)), async_op=True)
        later()
        assert torch.cat([*xs, x]).tolist() == [1, 1, 1, 3, 3]


@pytest.mark.parametrize("algorithm", ["", "ring", "bruck", "recursive-doubling", "halving-doubling"])
@ranks(4, backend=None)
def test_lists_meet_whole_tensors_under_any_algorithm(rank, algorithm, tmp_path):
    os.environ["TUTTI_ALGORITHM"] = algorithm
    dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=4)
    for length in (3, 100_000):
        want = [torch.arange(length) + 7 * r for r in range(4)]
        got = [torch.zeros_like(x) for x in want]
        if rank == 0:
            dist.all_gather_into_tensor(whole := torch.cat(got), want[rank])
            got = list(whole.chunk(4))
        else:
            dist.all_gather(got, got[rank].copy_(want[rank]) if rank == 1 else want[rank])
        same(got, want)
        dist.reduce_scatter(own := got[rank] if rank % 2 else torch.zeros_like(got[0]), got)
        same(own, 4 * want[rank])


@ranks(SIZE)
def test_lists_whose_tensors_share_memory(rank, device):
    def of(value):
        return torch.full((70_000,), float(value), device=device)

    dist.all_gather(xs := [of(9)] * SIZE if rank == 1 else [of(9) for _ in ALL], of(rank))
    same(xs, [of(2 if rank == 1 else r) for r in ALL])
    dist.all_to_all(xs := [of(10 * rank + r) for r in ALL], xs)
    same(xs, [of(10 * r + rank) for r in ALL])
    dist.reduce_scatter((xs := [of(r) for r in ALL])[0], xs)
    same(xs[0], of(3 * rank))
    dist.reduce_scatter(x := of(9), [of(r) for r in ALL], dist._make_nccl_premul_sum(rank + 1.0))
    same(x, of(6 * rank))


@ranks(2)
def test_a_list_takes_no_room_of_its_own(rank):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    own, blocks = torch.ones(1 << 24), [torch.ones(1 << 24) for _ in range(2)]
    dist.all_reduce(own)
    before = peak()
    dist.all_gather(blocks, own)
    dist.reduce_scatter(own, blocks)
    assert own[-1] == 4 and peak() - before < own.nbytes / 2


@ranks(SIZE)
def test_coalescing(rank, device):
    def of(value, length=2):
        return torch.full((length,), float(value), device=device)

    for where, async_ops in itertools.product((None, torch.device(device)), (False, True)):
        coalescing = functools.partial(dist._coalescing_manager, device=where, async_ops=async_ops)
        with coalescing() as reduced:
            for x in (sums := [of(rank), of(1, 100_000), of(2, 3)]):
                dist.all_reduce(x)
        with coalescing() as gathered:
            for n, x in enumerate(wholes := [of(9, 3), of(9, 6)], 1):
                dist.all_gather_into_tensor(x, of(rank, n))
        with coalescing() as scattered:
            for n, x in enumerate(parts := [of(9, 1), of(9, 2)], 1):
                dist.reduce_scatter_tensor(x, of(n, 3 * n))
        for manager in (reduced, gathered, scattered):
            manager.wait()
        same(sums, [of(3), of(3, 100_000), of(6, 3)])
        assert [x.tolist() for x in wholes + parts] == [[0, 1, 2], [0, 0, 1, 1, 2, 2], [3], [6, 6]]

    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
        dist.broadcast(x := of(rank), 1, async_op=True)
        dist.isend(of(rank), (rank + 1) % SIZE)
        dist.irecv(y := of(9), (rank - 1) % SIZE)
    manager.works[0].get_future().wait()
    same([x, y], [of(1), of((rank - 1) % SIZE)])


@ranks(2)
def test_calls_that_nobody_keeps_let_go_of_their_tensors(rank):
    storages = []
    for _ in range(100):
        dist.all_reduce(x := torch.ones(8), async_op=True)
        storages.append(StorageWeakRef(x.untyped_storage()))
        dist.barrier()
    assert sum(not storage.expired() for storage in storages) <= 3


@ranks(2)
def test_the_backend_allocates_shared_memory(rank):
    def is_shared(tensor):
        mappings = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
        return any(
            int(span.split("-")[0], 16) <= tensor.data_ptr() < int(span.split("-")[1], 16)
            for span, mode in mappings
            if "s" in mode
        )

    def note(state, bucket):
        state.append(is_shared(bucket.buffer()))
        return allreduce_hook(None, bucket)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    model.register_comm_hook(buckets := [], note)
    model(torch.ones(512) * rank).sum().backward()
    assert buckets == [True] and model.module.weight.grad[0, 0] == 0.5

    backend = dist.group.WORLD._get_backend(cpu := torch.device("cpu"))
    assert backend.supports_tensor_alloc(cpu)
    dist.all_reduce(x := backend.allocate_tensor(1 << 20, dtype=torch.bfloat16, device=cpu).fill_(rank + 1))
    assert is_shared(x) and x.dtype == torch.bfloat16 and x.unique().tolist() == [3]


@ranks(2)
def test_refusals_leave_the_group_usable(rank):
    x = torch.ones(4)
    for call, text in [
        (lambda: dist.all_reduce(x, ReduceOp.BXOR), "no reduction for float32"),
        (lambda: dist.all_reduce(x.to(torch.uint16)), "no SUM of torch.uint16"),
        (lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX), "sparse tensors can be summed"),
        (lambda: dist.all_reduce(x.long(), dist._make_nccl_premul_sum(0.5)), "whole factor"),
        (lambda: dist.reduce_scatter(x, [x, x], ReduceOp.BOR), "no reduction for float32"),
        (lambda: dist.all_gather([x], x), "1 tensors, for 2 ranks"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), x), "7 elements are not 4 for each"),
        (lambda: dist.all_gather_into_tensor(torch.ones(8).long(), x), "dtypes"),
        (lambda: dist.all_to_all_single(x, x.clone(), [1, 1], [2, 2]), "cannot be split"),
        (lambda: dist.all_to_all_single(x, x.clone(), [5, -1], [2, 2]), "cannot be split"),
        (lambda: dist.isend(x, 1 - rank, tag=-1), "negative"),
        (lambda: dist.batch_isend_irecv([P2POp(dist.irecv, x, 1 - rank, tag=-1)]), "negative"),
    ]:
        with pytest.raises(tutti.RefusedError, match=text):
            call()
    dist.all_reduce(x)
    assert x[0] == 2
