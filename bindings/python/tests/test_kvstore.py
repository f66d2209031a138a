"""tutti.kvstore, against PyTorch's own modules and optimizers."""

import contextlib
import copy
import doctest
import os
import pickle
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import PATIENCE, ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tutti
from tutti import kvstore
from tutti.kvstore import Op, Optimizer, Store


@pytest.fixture(params=[0, 2])
def servers(request):
    """The settings that lead a store to so many servers."""
    command, env = ["tutti", "kv", "serve", "--listen", "127.0.0.1:0"], os.environ | {"TUTTI_TOKEN": "a secret"}
    with contextlib.ExitStack() as stack:
        addresses = []
        for _ in range(request.param):
            server = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
            stack.callback(server.kill)
            addresses.append(server.stdout.readline().split()[-1])
        yield {"servers": addresses, "token": env["TUTTI_TOKEN"]}


@ranks(2, backend=None)
def test_arrays(rank, servers, tmp_path):
    with tutti.join() as comm:
        with Store(comm, checkpoints=tmp_path, **servers) as store:
            store.init("é/w", np.full((2, 3), 5 + rank, np.int32))
            assert store.pull("é/w", np.empty(6, np.int32)).tolist() == [5] * 6
            store.init_table("t", 2, optimizer=Optimizer("sgd", 1, clip=5))
            store.set_rate(2, "t")
            rows = np.ones((3, 2), np.float32)
            strided = np.arange(6, dtype=">i4").reshape(3, 2).T
            store.start(Op("é/w", push=strided, priority=1), Op("t", [2**64 - 1, rank, -1], rows, rows)).wait()
            assert rows.tolist() == [[-8, -8], [-2, -2], [-8, -8]]
            assert (store.step("t"), store.lost()) == (1, [])
            assert store.stats("t").rows == 3

            for call, words in [
                (lambda: store.push("v", rows), '"v".*no such key'),
                (lambda: store.push_rows("t", [1], rows), r'push_rows\("t"\).*float32 x 2'),
                (lambda: store.init("é/w", rows.ravel()), '"é/w".*int32 x 6'),
                (lambda: store.init("é/w", strided.T), r"'é/w'.*\(2, 3\).*\(3, 2\)"),
                (lambda: store.push("é/w", strided.T), r"'é/w'.*\(2, 3\).*\(3, 2\)"),
                (lambda: store.push_pull("é/w", np.empty(6, np.int32), None), "'é/w'.*None"),
                (lambda: store.push_pull("é/w", None, strided), "'é/w'.*None"),
                (lambda: store.push_rows("t", 1, rows), "list of integers"),
                (lambda: store.start([Op("t")]), "each Op"),
                (lambda: kvstore.EmbeddingBag(store, "bag", 2, mode="avg"), "choose from"),
                (lambda: Store(comm, optimizer="adam"), "kvstore.Optimizer"),
                (lambda: store.pull("é/w", strided), "contiguous"),
                (lambda: store.push_rows("t", np.ones(3), rows), "integers"),
                (lambda: store.push_rows("t", [1, 2, 2**64], rows), "integers"),
                (lambda: store.push("t\0", rows), "NUL"),
                (lambda: store.push("t", [1.0]), "NumPy array"),
                (lambda: Store(comm, mode="fast"), "choose from"),
                (lambda: Store(comm, staleness=1), "async"),
                (lambda: Store(comm, optimizer=Optimizer("lion", 1)), "choose from sgd"),
            ]:
                with pytest.raises(tutti.RefusedError, match=words):
                    call()
            assert store.peek_rows("t", iter([-1, 9, 9]), rows).tolist() == [[-8, -8], [0, 0], [0, 0]]
            assert copy.deepcopy(store) is store
            with pytest.raises(TypeError, match="state_dict"):
                pickle.dumps(store)
            for timeout in 0, 0.01:
                with pytest.raises(tutti.TimedOutError):
                    store.wait_for("never", timeout)
            store.publish(f"from {rank}", b"\0" * (rank + 1))
            assert store.wait_for(f"from {1 - rank}") == b"\0" * (2 - rank)
            assert store.wait_for(f"from {1 - rank}", timeout=0) == b"\0" * (2 - rank)
            store.checkpoint()

        with Store(comm, checkpoints=tmp_path, servers=[]) as store:
            store.init("é/w", np.zeros(6, np.int32))
            assert store.pull("é/w", np.empty(6, np.int32)).tolist() == [0, 4, 8, 2, 6, 10]
            if rank == 0:
                with pytest.raises(tutti.PeerError, match="rank 1"):
                    store.push("é/w", strided)
            else:
                with contextlib.suppress(tutti.PeerError):  # it may hear of rank 0's failure
                    store.close()


@ranks(2, backend=None)
def test_tensors_keep_the_order_of_their_stream(rank, servers, device):
    stream = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
    with Store(**servers) as store, stream:
        pattern = torch.arange(200_000.0, device=device) % 251

        def late(factor):
            if device == "cuda":
                torch.cuda._sleep(20_000_000)
            return pattern * factor

        store.init("sum", late(rank + 1))
        assert store.pull("sum", late(0)).equal(pattern)
        both = late(rank + 1)
        assert store.push_pull("sum", both, both).equal(3 * pattern)
        assert store.pull("sum", torch.empty(200_000)).equal(3 * pattern.cpu())

        store.init("halves", late(0).bfloat16())
        store.init("w", late(1), Optimizer("sgd", 1))
        halves, w = late(1).bfloat16(), late(0)
        store.start(Op("halves", push=halves, pull=halves), Op("w", push=late(2), pull=w)).wait()
        assert halves.equal(2 * pattern.bfloat16()) and w.equal(-3 * pattern)

        ids = torch.tensor([-1, 7], device=device)
        store.init_table("t", 4, optimizer=Optimizer("sgd", 1))
        store.push_rows("t", ids[: 2 * rank], late(1)[: 8 * rank])
        assert store.pull_rows("t", ids, late(0)[:8]).equal(-pattern[:8])


@ranks(1, backend=None)
def test_the_examples_in_the_documentation(rank, tmp_path):
    os.chdir(tmp_path)
    failed, attempted = doctest.testmod(kvstore)
    assert attempted > 10 and not failed
    failed, attempted = doctest.testmod(sys.modules[kvstore.EmbeddingBag.__module__])
    assert attempted and not failed


@ranks(1, backend=None)
def test_optimizers(rank, device):
    kinds = {"sgd": "SGD", "adagrad": "Adagrad", "adadelta": "Adadelta", "rmsprop": "RMSprop"}
    kinds |= {"adam": "Adam", "adamw": "AdamW", "adamax": "Adamax"}
    torch.manual_seed(0)
    with Store() as store:
        for name, kind in kinds.items():
            weights = nn.Parameter(torch.randn(50, 3, device=device))
            optimizer = getattr(torch.optim, kind)([weights], lr=0.1, weight_decay=0.2)
            store.init(name, weights, Optimizer(name, 0.1, weight_decay=0.2))
            for _ in range(20):
                weights.grad = torch.randn_like(weights)
                optimizer.step()
                got = store.push_pull(name, torch.empty_like(weights), weights.grad)
            torch.testing.assert_close(got, weights.detach())


class Model(nn.Module):
    def __init__(self, bag):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.layer = bag, nn.Linear(4, 1)

    def forward(self, ids):
        return self.layer(self.bag(ids).tanh()).square().mean()


@ranks(2)
def test_embedding_bag_in_ddp_trains_as_in_one_process(rank, servers, device):
    vocabulary = (torch.arange(20, device=device) - 10) << 59
    with Store(optimizer=Optimizer("adagrad", 0.5, epsilon=1e-3), **servers) as store:
        bag = kvstore.EmbeddingBag(store, "bag", 4, mode="sum", seed=3)
        first = bag.eval()(vocabulary[:, None]).detach()
        assert store.stats().rows == 0
        whole = Model(nn.EmbeddingBag.from_pretrained(first.clone(), freeze=False, mode="sum")).to(device)
        shared = DistributedDataParallel(Model(bag.train()).to(device))
        optimizers = [
            torch.optim.Adagrad(whole.bag.parameters(), lr=0.5, eps=1e-3),
            torch.optim.SGD([*whole.layer.parameters(), *shared.parameters()], lr=0.1),
        ]
        for _ in range(5):
            batch = torch.randint(20, (8, 3)).to(device)
            whole(batch).backward()
            shared(vocabulary[batch[rank::2]]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(bag.eval()(vocabulary[:, None]), whole.bag.weight.detach(), atol=1e-4, rtol=0)
        torch.testing.assert_close(shared.module.layer.weight, whole.layer.weight)
        assert not torch.allclose(first, whole.bag.weight, atol=0.1)

        # A worker with nothing to look up still takes part.
        bag.train()(vocabulary[:rank], torch.tensor([0], device=device)).sum().backward()
        assert store.step("bag") == 6


class Towers(nn.Module):
    """Uses one table three times, through two modules."""

    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.layer = first, second, nn.Linear(4, 1)

    def forward(self, ids):
        both = self.first(ids) * self.second(ids[:, :2]) - 3 * self.first(ids[:, 1:])
        return self.layer(both.tanh()).square().mean()


def shared_table(store):
    """Returns Towers on a table, and its equal in plain PyTorch."""
    bags = [kvstore.EmbeddingBag(store, "shared", 4, mode=mode, normal=0.3) for mode in ("sum", "mean")]
    first = store.peek_rows("shared", range(20), torch.empty(20, 4))
    plain = [nn.EmbeddingBag.from_pretrained(first, freeze=False, mode=bag.mode) for bag in bags]
    plain[1].weight = plain[0].weight
    return Towers(*bags), Towers(*plain)


def assert_trained_alike(store, ours, plain):
    rows = store.peek_rows("shared", range(20), torch.empty(20, 4))
    torch.testing.assert_close(rows, plain.first.weight.detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(ours.layer.weight, plain.layer.weight, check_device=False)  # FSDP2 takes any GPU


@ranks(1, backend=None)
def test_all_uses_of_a_table_in_a_pass_are_one_step(rank):
    with Store(optimizer=Optimizer("adagrad", 0.1, epsilon=1e-3)) as store:
        ours, plain = shared_table(store)
        optimizers = [
            torch.optim.Adagrad(plain.first.parameters(), lr=0.1, eps=1e-3),
            torch.optim.SGD([*plain.layer.parameters(), *ours.parameters()], lr=0.1),
        ]
        for batch in torch.randint(20, (5, 8, 3)):
            plain(batch).backward()
            ours(batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert store.step("shared") == 5
        assert_trained_alike(store, ours, plain)


@ranks(1, backend=None)
def test_nested_failed_and_frozen_passes_train_as_in_pytorch(rank, device):
    def nested(model, batch):
        def stage(x):
            return x * model.first(batch)

        x = checkpoint(stage, torch.ones(8, 4, device=device, requires_grad=True), use_reentrant=True)
        checkpoint(lambda x: checkpoint(stage, x, use_reentrant=True), x, use_reentrant=True).sum().backward()

    def after_a_failure(model, batch):
        early = torch.ones((), device=device, requires_grad=True) * 2
        early.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (early + model.first(batch).sum()).backward()
        model.zero_grad()
        model.second(batch).sum().backward()

    def chosen(model, batch):
        torch.autograd.grad(model(batch), list(model.parameters()))
        model(batch).backward(inputs=list(model.layer.parameters()))
        model(batch).backward(inputs=list(model.parameters()))

    def frozen(model, batch):
        model.first.requires_grad_(False)
        model.layer(model.first(batch)).sum().backward()
        model.first.requires_grad_()

    with Store(optimizer=Optimizer("adagrad", 0.1, epsilon=1e-3)) as store:
        ours, plain = (model.to(device) for model in shared_table(store))
        optimizer = torch.optim.Adagrad(plain.first.parameters(), lr=0.1, eps=1e-3)
        for train in nested, after_a_failure, frozen, chosen, nested:
            batch = torch.randint(20, (8, 3), device=device)
            train(ours, batch)
            train(plain, batch)
            optimizer.step()
            optimizer.zero_grad()
        assert store.step("shared") == 4
        assert_trained_alike(store, ours.cpu(), plain.cpu())


@ranks(2)
def test_accumulation_and_a_grad_scaler_train_as_in_pytorch(rank, servers):
    with Store(optimizer=Optimizer("adagrad", 7, epsilon=1e-3), **servers) as store:
        ours, plain = shared_table(store)
        batches, scales = torch.randint(20, (6, 3, 8, 3)), []
        for model, table, share in [
            (plain, torch.optim.Adagrad(plain.first.parameters(), lr=0.1, eps=1e-3), slice(None)),
            (DistributedDataParallel(ours), kvstore.EmbeddingOptimizer(ours, lr=0.1), slice(rank, None, 2)),
        ]:
            towers = getattr(model, "module", model)
            dense = torch.optim.SGD(towers.layer.parameters(), lr=0.1)
            scaler, schedule = torch.amp.GradScaler("cpu"), torch.optim.lr_scheduler.ExponentialLR(table, 0.9)
            for step, parts in enumerate(batches):
                for part in parts:
                    loss = model(part[share])
                    if step == 2 and (model is plain or rank == 1):  # only the table overflows, on only one worker
                        loss = loss + 1e38 * towers.first(part).sum()
                    scaler.scale(loss).backward()
                if step % 2:
                    scaler.unscale_(table)
                for optimizer in table, dense:
                    scaler.step(optimizer)
                scaler.update()
                schedule.step()
                model.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [2**15] * 2 and store.step("shared") == 5
        assert_trained_alike(store, ours, plain)

        for dropping in table, ours.first:
            ours.first(batches[0, 0]).sum().backward()
            dropping.zero_grad()
            table.step()
        assert store.step("shared") == 5


@ranks(2)
def test_a_parent_freezes_a_bag_and_drops_its_gradient_as_in_pytorch(rank):
    with Store(optimizer=Optimizer("sgd", 0.1)) as store:
        ours, plain = shared_table(store)
        batches = torch.randint(20, (6, 8, 3))
        for model, table in [
            (plain, torch.optim.SGD(plain.first.parameters(), lr=0.1)),
            (DistributedDataParallel(ours), kvstore.EmbeddingOptimizer(ours)),
        ]:
            towers = getattr(model, "module", model)
            model(batches[0]).backward()
            model.zero_grad()
            model(batches[1]).backward()
            table.step()
            model.zero_grad(set_to_none=False)

            early = towers(batches[2])
            assert model.requires_grad_(False) is model and not towers(batches[3]).requires_grad
            towers.layer.requires_grad_()
            (early + towers(batches[3])).backward()
            table.step()

            model.requires_grad_(requires_grad=True)
            copy.deepcopy(towers).requires_grad_(False)
            model(batches[4]).backward()
            table.step()
        assert store.step("shared") == 2
        assert_trained_alike(store, ours, plain)


@pytest.mark.parametrize("views", [False, True])
@ranks(2)
def test_loops_over_the_parameters_and_eval_mode_train_as_in_pytorch(rank, views):
    with Store(optimizer=Optimizer("sgd", 0.1)) as store:
        ours, plain = shared_table(store)
        batches = torch.randint(20, (7, 8, 3))
        for model, table in [
            (plain, torch.optim.SGD(plain.first.parameters(), lr=0.1)),
            (DistributedDataParallel(ours, gradient_as_bucket_view=views), kvstore.EmbeddingOptimizer(ours)),
        ]:
            towers = getattr(model, "module", model)
            dense = torch.optim.SGD((plain.layer if model is plain else model).parameters(), lr=0.1)
            for step, batch in enumerate(batches):
                model.train(step != 1)
                if step == 2:
                    for parameter in model.parameters():
                        parameter.requires_grad = False
                    towers.layer.requires_grad_()
                elif step == 3:
                    model.requires_grad_(False)
                    for parameter in model.parameters():
                        parameter.requires_grad = True
                (towers if step == 2 else model)(batch).backward()
                for parameter in model.parameters():
                    if step == 4:
                        parameter.grad = None
                    elif step == 5:
                        parameter.grad.zero_()
                for optimizer in dense, table:
                    optimizer.step()
                    optimizer.zero_grad()
        assert store.step("shared") == 4
        assert_trained_alike(store, ours, plain)
        assert list(ours.state_dict()) == ["layer.weight", "layer.bias"]
        ours.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
@ranks(2)
def test_a_wrapper_and_its_checkpoint_leave_a_bag_alone(rank, wrap):
    with Store(optimizer=Optimizer("sgd", 0.1)) as store:
        ours, plain = shared_table(store)
        batches = torch.randint(20, (4, 8, 3))
        for towers, model in (plain, plain), (ours, wrap(ours)):
            optimizer, bag = torch.optim.SGD(model.parameters(), lr=0.1), towers.second
            for step, batch in enumerate(batches):
                towers.second = towers.first if step % 2 else bag  # so every other pass skips a bag
                model(batch if model is plain else batch[rank::2]).backward()
                optimizer.step()
                optimizer.zero_grad()
        weights, state = get_state_dict(model, optimizer)
        assert list(weights) == ["layer.weight", "layer.bias"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        if wrap is fully_shard:
            model.unshard()
        assert_trained_alike(store, ours, plain)


@ranks(1, backend=None)
def test_a_compiled_model_does_not_trace_the_store(rank):
    with Store(optimizer=Optimizer("sgd", 1)) as store, warnings.catch_warnings(record=True) as said:
        bag = kvstore.EmbeddingBag(store, "words", 1, normal=0)
        model = torch.compile(nn.Sequential(bag, nn.Flatten()), backend="aot_eager")
        for step in range(3):
            (output := model(torch.tensor([[7]]))).sum().backward()
            assert output.item() == -step
        assert not [warning for warning in said if "Dynamo" in str(warning.message)]


@ranks(1, backend=None)
def test_what_would_pass_a_table_by_is_refused(rank):
    ids = torch.tensor([[1, 2]])
    with Store(optimizer=Optimizer("sgd", 1)) as store:
        model = Model(kvstore.EmbeddingBag(store, "words", 4))
        with pytest.raises(tutti.RefusedError, match=r"eval mode.*requires_grad_\(False\)"):
            model.eval()(ids).backward()
        with pytest.raises(tutti.RefusedError, match="the store's Optimizer trains"):
            torch.optim.SGD(model.bag.parameters(), lr=0.1)
        assert store.step("words") == 0

        replaced = copy.deepcopy(model.bag)
        with pytest.raises(tutti.RefusedError, match="has been replaced"):
            torch.func.functional_call(replaced, {name: p + 0 for name, p in replaced.named_parameters()}, ids)

        clipped = Model(kvstore.EmbeddingBag(store, "clipped", 4, optimizer=Optimizer("sgd", 1, clip=1)))
        for clip in nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_:
            model.train()(ids).backward()
            with pytest.raises(tutti.RefusedError, match="give the table's Optimizer a clip"):
                clip(model.parameters(), 0.1)
            clipped(ids).backward()
            clip(clipped.parameters(), 0.1)


@ranks(1, backend=None)
def test_a_bag_is_not_led_astray_in_silence(rank):
    with Store(optimizer=Optimizer("sgd", 1)) as store:
        bag = kvstore.EmbeddingBag(store, "words", 1, normal=0)
        optimizer, teacher = kvstore.EmbeddingOptimizer(bag), copy.deepcopy(bag).requires_grad_(False)
        with pytest.raises(tutti.Error, match="integers"):
            bag(torch.tensor([[7.9]]))

        bag(torch.tensor([[7]])).sum().backward()
        teacher.zero_grad()
        optimizer.step()

        bag(torch.tensor([[7]])).sum().backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        with pytest.raises(tutti.Error, match="give the table's Optimizer a clip"):
            optimizer.step()
        assert teacher(torch.tensor([[7]])).item() == -1


@ranks(1, backend=None)
def test_accumulation_and_scaling_are_refused_without_an_embedding_optimizer(rank):
    ids = torch.tensor([[1, 2]])
    with Store(optimizer=Optimizer("sgd", 1)) as store:
        model = Model(kvstore.EmbeddingBag(store, "accumulated", 4))
        model(ids).backward()  # before there is an optimizer
        for rate in 0.1, 0.01:
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            for _ in range(2):
                model(ids).backward()
                optimizer.step()
        model(ids).backward()
        with pytest.raises(tutti.RefusedError, match=r"accumulate.*EmbeddingOptimizer"):
            model(ids).backward()

        alone = kvstore.EmbeddingBag(store, "alone", 4)  # with which that optimizer has nothing to do
        for _ in range(2):
            alone(ids).sum().backward()

        scaled, scaler = kvstore.EmbeddingBag(store, "scaled", 4), torch.amp.GradScaler("cpu")
        for bag in scaled, alone:
            with pytest.raises(tutti.RefusedError, match=r"GradScaler.*EmbeddingOptimizer"):
                scaler.scale(bag(ids).sum()).backward()
        assert [store.step(key) for key in ("accumulated", "alone", "scaled")] == [6, 2, 0]

        for wrong in optimizer.param_groups[0]["params"], model.layer:
            with pytest.raises(tutti.RefusedError, match="module"):
                kvstore.EmbeddingOptimizer(wrong)


@ranks(2, backend=None)
def test_a_signal_ends_a_call_that_waits_for_a_round(rank, servers):
    with tutti.join() as comm, contextlib.suppress(tutti.PeerError), Store(comm, **servers) as store:
        w = np.zeros(2, np.float32)
        store.init_many({"w": w, "v": np.ones((2, 3))})
        assert store.pull("v", np.empty(6)).tolist() == [1] * 6
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                store.push_pull("w", w, w)
        comm.barrier()


def test_the_example():
    if not Path("/usr/share/wordnet/data.noun").exists() and not os.environ.get("CI"):
        pytest.skip("NOTICE: it needs Debian's wordnet-base")
    example = Path(__file__).parents[3] / "examples/torch/glosses.py"
    command = ["tutti", "run", "-n", "2", "--servers", "1", "--", sys.executable, example, "--steps", "100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"test accuracy (\S+)", done.stdout)[0]) > 0.5  # the commonest category has 0.14
