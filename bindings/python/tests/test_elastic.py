import collections
import contextlib
import copy
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import time
import types
import urllib.request

import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import tutti

FORK = multiprocessing.get_context("fork")


class Job:
    """Processes that run program(number, log). The first ones form the job, and the others are newcomers."""

    def __init__(self, folder, size, program, **settings):
        self.folder, self.size, self.program, self.settings = folder, size, program, settings
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.processes = []
        for _ in range(size):
            self.add()

    def add(self):
        self.processes.append(FORK.Process(target=self._run, args=[len(self.processes)]))
        self.processes[-1].start()

    def _run(self, number):
        os.environ.update(TUTTI_TOKEN=str(self.folder), TUTTI_ELASTIC="1", TUTTI_TIMEOUT=f"{PATIENCE}s")
        os.environ.update(self.settings)
        if number < self.size:
            os.environ.update(RANK=str(number), WORLD_SIZE=str(self.size), TUTTI_ADDR=self.address)
        else:
            os.environ.update(TUTTI_JOIN=self.address)

        def log(step, record):
            torch.save(record, partial := self.folder / f"partial{number}")
            partial.rename(self.folder / f"step-{step}-{number}")

        self.program(number, log)

    def wait(self, count=None):
        """Returns the exit codes of the first count processes."""
        end = time.monotonic() + PATIENCE / 2
        while None in (codes := [process.exitcode for process in self.processes[:count]]) and time.monotonic() < end:
            time.sleep(0.01)  # join would wait for their children too
        return codes

    def records(self):
        """Returns what was logged, by step and process."""
        found = collections.defaultdict(dict)
        for path in self.folder.glob("step-*"):
            _, step, number = path.name.split("-")
            found[int(step)][int(number)] = torch.load(path, map_location="cpu")
        return dict(sorted(found.items()))


@pytest.fixture
def start(tmp_path):
    jobs = []
    yield lambda *arguments, **settings: jobs.append(Job(tmp_path, *arguments, **settings)) or jobs[-1]
    for process in itertools.chain(*(job.processes for job in jobs)):
        process.kill()
        process.join()


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Net(nn.Module):
    """It has several buckets, buffers, a part that only some ranks use, one that none does, and one used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.twice = nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Linear(600, 600)
        self.some, self.none, self.last = nn.Linear(600, 600), nn.Linear(2, 2), nn.Linear(600, 1)

    def forward(self, x, detour, reentrant):
        x = self.norm(self.first(x)).tanh()
        for _ in range(2):
            x = (checkpoint(self.twice, x, use_reentrant=True) if reentrant else self.twice(x)).tanh()
        return self.last(self.some(x) if detour else x)


def batch(step, member, part, device):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + member * 2 + part)).to(device)
    return x, x.sum(1, keepdim=True)


def trainer(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize("form", ["plain", "reentrant", "compiled"])
def test_each_step_is_that_of_the_ranks_that_took_part(start, device, form):
    def program(number, log):
        torch.manual_seed(number)
        net = Net().to(device)
        optimizer, scheduler = trainer(net)
        scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=2)
        run = tutti.Elastic(net, optimizer, scheduler, scaler)
        model = torch.compile(run.model, backend="aot_eager") if form == "compiled" else run.model
        dist.barrier()
        for step in run.steps(8):
            me = run.members[run.rank]
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for part in range(2):
                if (number, step, part) == (0, 2, 1):  # after some of its buckets have gone
                    net.first.weight.register_hook(lambda gradient: time.sleep(0.2) or die())
                with run.model.no_sync() if part == 0 else contextlib.nullcontext():
                    x, y = batch(step, me, part, device)
                    loss = (model(x, me % 2 == 1, form == "reentrant") - y).square().mean()
                    scaler.scale(loss).backward()
            members = run.members
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if (number, step) == (1, 5):
                die()
            dist.all_reduce(mean := torch.tensor([6.0 * 2**me], device=device), dist.ReduceOp.AVG)
            assert mean.item() == pytest.approx(6 * sum(2**member for member in run.members) / run.size)
            assert (dist.get_rank(), dist.get_world_size()) == (run.rank, run.size)
            log(step, {"members": members, "state": net.state_dict(), "scale": scaler.get_scale()})

    job = start(3, program, TUTTI_ELASTIC="3")
    for dead in 1, 2:
        assert job.wait(dead)[-1] == -signal.SIGKILL
        job.add()
    assert job.wait()[2:] == [0, 0, 0]
    # A backward pass in this process would start CUDA, which no later rank could then use.
    assert start(1, lambda *_: train_alone_and_compare(job.records())).wait() == [0]


def train_alone_and_compare(records):
    torch.manual_seed(0)
    net = Net()
    optimizer, scheduler = trainer(net)
    sets = [(0, 1, 2)] * 2 + [(1, 2)] + [(1, 2, 3)] * 3 + [(2, 3, 4)] * 2
    for step, members in enumerate(sets):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        buffers = None
        for member, part in itertools.product(members, range(2)):
            x, y = batch(step, member, part, "cpu")
            ((net(x, member % 2 == 1, False) - y).square().mean() / len(members)).backward()
            if (member, part) == (members[0], 1):
                buffers = copy.deepcopy(net.norm.state_dict())
        net.norm.load_state_dict(buffers)
        optimizer.step()
        scheduler.step()
        first, *others = records[step].values()
        assert first["members"] == members and first["scale"] == 4 * 2 ** ((step + 1) // 2)
        torch.testing.assert_close(first["state"], net.state_dict(), rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_a_newcomer_gets_the_gradients_of_an_unfinished_accumulation(start):
    def program(number, log):
        net = nn.Linear(1, 1, bias=False)
        run = tutti.Elastic(net)
        for step in run.steps(4):
            if (number, step) == (0, 1):
                die()
            run.model(torch.ones(1)).backward()
            log(step, net.weight.grad.item())

    job = start(2, program, TUTTI_ELASTIC="2")
    job.wait(1)
    job.add()
    assert job.wait()[1:] == [0, 0]
    assert job.records()[3] == {1: 4, 2: 4}


@pytest.mark.parametrize("transport", ["shm,tcp", "tcp"])
def test_each_sample_is_used_once_though_workers_outlive_their_rank(start, transport):
    def program(number, log):
        net, loader = nn.Linear(1, 1), tutti.ElasticLoader(range(50), 3, seed=7, num_workers=1)
        run = tutti.Elastic(net, loader)
        for step in run.steps(13):
            samples = next(loader)
            if (number, step) in ((0, 2), (1, 5)):
                if os.fork() == 0:  # a worker that lasts as long as the test
                    os.close(test_ends)
                    os.read(test_lasts, 1)
                    os._exit(0)
                die()
            run.model(torch.ones(1)).backward()
            log(step, (samples.tolist(), loader.epoch))

    test_lasts, test_ends = os.pipe()
    with open(test_lasts), open(test_ends, "w"):
        job = start(3, program, TUTTI_ELASTIC="2", TUTTI_TRANSPORT=transport)
        job.wait(2)
        job.add()
        assert job.wait()[2:] == [0, 0]
    records = job.records()
    used = [sample for step in records.values() for samples, _ in step.values() for sample in samples]
    assert len(used) == 3 * (2 * 3 + 3 * 2 + 1 + 7 * 2)
    assert sorted(collections.Counter(used).values()) == [1] * (100 - len(used)) + [2] * (len(used) - 50)
    assert [epoch for _, epoch in records[12].values()] == [1, 1]


def test_a_rank_that_raises_or_is_told_to_stop_is_lost(start, capfd):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for step in run.steps(5):
            if (number, step) == (0, 1):
                raise ValueError("a bad batch")
            if (number, step) == (1, 2):
                os.kill(os.getpid(), signal.SIGTERM)
            run.model(torch.ones(1)).backward()
            log(step, run.members)

    job = start(3, program)
    assert job.wait() == [1, 128 + signal.SIGTERM, 0]
    assert [set(step.values()) for step in job.records().values()] == [{(0, 1, 2)}, {(1, 2)}, {(1, 2)}, {(2,)}, {(2,)}]
    said = capfd.readouterr().err
    assert 'raise ValueError("a bad batch")' in said and "was told to stop" in said


@pytest.mark.parametrize("moment", ["in the last step", "while it saves", "never"])
def test_the_job_ends_well_only_if_the_result_is_saved(start, capfd, moment):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for _ in run.steps(1):
            run.model(torch.ones(1)).backward()
            if number == 0 and moment == "in the last step":
                die()
        if run.rank == 0:
            time.sleep(0.5)
            die() if moment == "while it saves" else log(0, "saved")

    job = start(3, program)
    job.processes[2].join(PATIENCE / 2)
    if moment == "while it saves":
        assert job.wait()[1:] == [1, 1] and "after the last step, rank 0" in capfd.readouterr().err
    else:
        assert list(job.records()[0].values()) == ["saved"] and job.wait()[1:] == [0, 0]


def test_a_rank_that_exits_early_holds_nobody_up(start):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for step in run.steps(3):
            if (number, step) == (0, 1):
                return
            run.model(torch.ones(1)).backward()

    assert start(3, program).wait() == [0, 0, 0]


def test_a_newcomer_enters_the_loop_and_the_phase_that_the_job_is_in(start):
    def program(number, log):
        net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
        optimizer, scheduler = trainer(net)
        run = tutti.Elastic(net, optimizer, scheduler)
        for stop in 100, 4, 6, 8:
            for step in run.steps(stop):
                if step == 1:
                    net[0].requires_grad_(False).eval(), net[1].requires_grad_(True)
                    break
                if (number, step) == (0, 4):
                    die()
                optimizer.zero_grad()
                run.model(torch.full([1], number + 1.0)).backward()
                optimizer.step()
                log(step, (stop, scheduler.last_epoch, net[0].training, net.state_dict()))
            scheduler.step()

    job = start(2, program, TUTTI_ELASTIC="2")
    job.wait(1)
    job.add()
    assert job.wait()[1:] == [0, 0]
    for step, want in (5, (6, 2, False)), (7, (8, 3, False)):
        member, newcomer = job.records()[step][1], job.records()[step][2]
        assert member[:3] == newcomer[:3] == want
        torch.testing.assert_close(member[3], newcomer[3], rtol=0, atol=0)


def test_a_job_resumes_at_the_step_of_rank_0(start):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1), start=5 if number == 0 else 0)
        for epoch in range(run.step // 2, 4):
            for step in run.steps(2 * (epoch + 1)):
                if (number, step) == (0, 6):
                    die()
                run.model(torch.ones(1)).backward()
                log(step, epoch)

    job = start(2, program, TUTTI_ELASTIC="2")
    job.wait(1)
    job.add()
    assert job.wait()[1:] == [0, 0]
    assert job.records() == {5: {0: 2, 1: 2}, 6: {1: 3}, 7: {1: 3, 2: 3}}


def await_newcomers(pids):
    def status(pid):
        return subprocess.run(["tutti", "status", str(pid.value)], capture_output=True, text=True).stdout

    while not all("the members of the job to call Grow" in status(pid) for pid in pids):
        time.sleep(0.05)
    time.sleep(0.5)  # for the member to hear them


@pytest.mark.parametrize(("frozen", "step", "left"), [((1, 2), 1, (0,)), ((0,), 2, (1, 2))])
def test_newcomers_outvote_a_member_only_after_their_first_step(start, frozen, step, left):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for now in run.steps(3):
            if now == 0:
                await_newcomers(newcomers)
            if now == step and number in frozen:
                assert run.size == 3
                os.kill(os.getpid(), signal.SIGSTOP)
            run.model(torch.ones(1)).backward()
            log(now, run.members)

    newcomers = [FORK.Value("i", 1) for _ in range(2)]
    job = start(1, program, TUTTI_TIMEOUT="2s")
    for pid in newcomers:
        job.add()
        pid.value = job.processes[-1].pid
    for number in left:
        job.processes[number].join(PATIENCE / 2)
    assert job.records().get(2) == dict.fromkeys(left, left)


def test_the_last_member_hands_over_and_its_workers_outlast_sigterm(start):
    def program(number, log):
        loader = tutti.ElasticLoader(range(9), 1, num_workers=1)
        run = tutti.Elastic(nn.Linear(1, 1), loader)
        for step in run.steps(3):
            next(loader)
            if step == 0:
                await_newcomers([newcomer])
                pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
                subprocess.run(["sh", "-c", 'kill "$@"', "kill", *map(str, pids)], check=True)
                for _ in range(5):
                    next(loader)
            run.model(torch.ones(1)).backward()
            log(step, run.members)

    newcomer = FORK.Value("i", 1)
    job = start(1, program)
    job.add()
    newcomer.value = job.processes[1].pid
    assert job.wait() == [128 + signal.SIGTERM, 0]
    assert job.records()[2] == {1: (1,)}


def test_rank_0_dies_while_it_sends_the_first_state(start):
    class Fatal:
        def state_dict(self):
            return die() if os.environ["RANK"] == "0" else os.environ["RANK"]

        def load_state_dict(self, state):
            assert state == "1"

    assert start(3, lambda *_: tutti.Elastic(nn.Linear(1, 1), Fatal())).wait() == [-signal.SIGKILL, 0, 0]


def test_too_few_ranks_wait_for_a_slow_newcomer(start):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for step in run.steps(3):
            if number == 0:
                die()
            run.model(torch.ones(1)).backward()
            log(step, run.members)

    job = start(2, program, TUTTI_ELASTIC="2", TUTTI_TIMEOUT="3s")
    job.wait(1)
    time.sleep(4)
    job.add()
    assert job.wait() == [-signal.SIGKILL, 0, 0] and job.records()[2] == {1: (1, 2), 2: (1, 2)}


def test_a_newcomer_with_another_model_harms_nobody(start, capfd):
    def program(number, log):
        if number == 2:
            next(tutti.Elastic(nn.Linear(2, 1)).steps(3))
        run = tutti.Elastic(nn.Linear(1, 1))
        for step in run.steps(3):
            if number == 0:
                die()
            run.model(torch.ones(1)).backward()
            log(step, run.members)

    job = start(2, program, TUTTI_ELASTIC="2")
    job.wait(1)
    job.add()
    job.processes[2].join(PATIENCE / 2)
    job.add()
    assert job.wait() == [-signal.SIGKILL, 0, 1, 0] and "size mismatch for weight" in capfd.readouterr().err
    assert job.records()[2] == {1: (1, 3), 3: (1, 3)}


def test_calls_of_the_default_group(start):
    def program(number, log):
        net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        net[0].requires_grad_(False)
        run = tutti.Elastic(net)
        with pytest.warns(RuntimeWarning, match="a newcomer cannot communicate before its first step"):
            dist.all_reduce(torch.ones(1))
        next(run.steps(1))
        with pytest.raises(tutti.RefusedError, match="steps are counted through all loops"):
            next(run.steps(1))
        dist.broadcast_object_list(words := [f"from {number}"], src=1)
        dist.all_reduce(most := torch.full((3, 2), number).t(), dist.ReduceOp.MAX, async_op=True).wait()
        assert words == ["from 1"] and most.eq(2).all()
        for refused in lambda: dist.all_gather([most] * 3, most), lambda: dist.new_group([0, 1, 2]):
            with pytest.raises(tutti.RefusedError, match="under Elastic"):
                refused()

        net[0].requires_grad_(True)
        run.model(torch.full([1], float(number))).backward()
        torch.testing.assert_close(net[0].weight.grad, net[1].weight.detach())
        if number == 1:
            die()
        with pytest.raises(tutti.PeerError, match="rank 1 was lost before its broadcast"):
            dist.broadcast(most, 1)
        dist.barrier()
        dist.destroy_process_group()

    assert start(3, program).wait() == [0, -signal.SIGKILL, 0]


@pytest.mark.parametrize("op", ["SUM", "MAX"])
def test_a_reduction_that_would_lack_a_share_is_an_error(start, op):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        for step in run.steps(3):
            if number == 3 - step:
                die()
            if step == 1:
                dist.barrier()  # which tells the program of no loss
            elif step == 2:
                run.model(torch.ones(1)).backward()  # from which on the step is the survivors'
            share = torch.tensor([2**number])
            if step < 2:
                with pytest.raises(tutti.PeerError, match=f"lack the share of rank {3 - step}") as caught:
                    dist.all_reduce(share, getattr(dist.ReduceOp, op))
                assert caught.value.rank == 3 - step and share.item() == 2**number
            dist.all_reduce(share, getattr(dist.ReduceOp, op))
            assert share.item() == {"SUM": [7, 3, 1], "MAX": [4, 2, 1]}[op][step]

    assert start(4, program).wait() == [0, *[-signal.SIGKILL] * 3]


def test_grow_and_what_the_status_and_the_metrics_say_of_it(start):
    port = next(port for port in range(19000, 20000, 2) if is_free(port) and is_free(port + 1))

    def program(number, log):
        comm = tutti.join()
        if number < 2:
            assert comm.grow() is comm
            comm.barrier()
        if number == 0:
            die()
        elif number == 1:
            comm = comm.shrink()
        while comm.size < 2:
            comm = comm.grow()
        assert comm.all_gather(numpy.array(number)).tolist() == [1, 2]
        comm.barrier()
        status = subprocess.check_output(["tutti", "status", str(os.getpid())], text=True)
        assert "2 ranks; 2 live, 1 lost, 1 joined" in status
        for offset, member in enumerate([2, 1]):
            metrics = urllib.request.urlopen(f"http://127.0.0.1:{port + offset}").read().decode()
            for name, value in ("members", 2), ("joins_total", 1), ("losses_total", 1):
                assert f'tutti_{name}{{rank="{member}"}} {value}\n' in metrics
        comm.barrier()

    job = start(2, program, TUTTI_METRICS=f"127.0.0.1:{port}")
    job.wait(1)
    job.add()
    assert job.wait()[1:] == [0, 0]


def test_an_optimizer_that_a_newcomer_would_lack_is_refused(start):
    def program(number, log):
        net = nn.Linear(1, 1)
        wrapped, left_out, unrelated = (torch.optim.Adam(each.parameters()) for each in (net, net, nn.Linear(1, 1)))
        wrapper = types.SimpleNamespace(state_dict=wrapped.state_dict, load_state_dict=wrapped.load_state_dict)
        for _ in tutti.Elastic(net, wrapper).steps(2):
            wrapped.step()
            unrelated.step()
            with pytest.raises(tutti.RefusedError, match="pass the Adam to Elastic"):
                left_out.step()

    assert start(1, program).wait() == [0]


def test_a_sampler_serves_only_until_the_next_step(start):
    def program(number, log):
        run = tutti.Elastic(nn.Linear(1, 1))
        training = iter(DataLoader(range(6), sampler=DistributedSampler(range(6))))
        for step in run.steps(3):
            if (number, step) == (0, 1):
                die()
            run.model(torch.ones(1)).backward()
            evaluation = DistributedSampler(range(6), shuffle=False)
            log(step, list(evaluation))
            if step == 0:
                kept = evaluation
        for samples in training, iter(kept):
            with pytest.raises(tutti.RefusedError, match="make a new sampler for each evaluation"):
                next(samples)

    job = start(3, program)
    assert job.wait()[1:] == [0, 0] and job.records()[2] == {1: [0, 2, 4], 2: [1, 3, 5]}


def test_what_is_not_covered_is_refused(start):
    def program(number, log):
        for arguments, cause in [
            ([torch.ones(1)], "takes the module first"),
            ([nn.Linear(1, 1), 7], "state_dict and load_state_dict of the int"),
            ([nn.LazyLinear(1)], "initialised parameters on each rank, and weight"),
            ([nn.SyncBatchNorm(1)], "SyncBatchNorm"),
        ]:
            with pytest.raises(tutti.RefusedError, match=cause):
                tutti.Elastic(*arguments)
        with pytest.raises(tutti.RefusedError, match="pass the ElasticLoader"):
            next(tutti.ElasticLoader(range(3), 1))
        for option in "shuffle", "drop_last", "sampler":
            with pytest.raises(tutti.RefusedError, match=f"remove {option}"):
                tutti.ElasticLoader(range(3), 1, **{option: True})
        run = tutti.Elastic(nn.Embedding(2, 2, sparse=True))
        with pytest.raises(tutti.RefusedError, match="copy or save the module itself"):
            torch.optim.swa_utils.AveragedModel(run.model)
        with pytest.raises(tutti.RefusedError, match="remove init_process_group"):
            tutti.Elastic(nn.Linear(1, 1))
        with pytest.raises(tutti.RefusedError, match="sparse"):
            run.model(torch.tensor(1)).sum().backward()

    assert start(1, program).wait() == [0]
