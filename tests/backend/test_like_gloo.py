"""What torch's own features do on Gloo, they do on rankup. Each case runs on both, and the results match."""

import contextlib
import tempfile
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.backend.ranks import HAS_DISPATCHER, Ranks, sum_of_ranks
from tests.support.processes import PATIENCE, eventually

needs_dispatcher = pytest.mark.skipif(not HAS_DISPATCHER, reason="torch has no Python backends before 2.14")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with contextlib.closing(Ranks([None] * 2, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks.join()


def gradients(model, steps=1):
    for _ in range(steps):
        model.zero_grad()
        model(torch.full((2, 3), dist.get_rank() + 0.1)).sum().backward()
    return [parameter.grad.tolist() for parameter in model.parameters()]


def compiled_ddp(group):
    model = DistributedDataParallel(torch.nn.Linear(3, 2), process_group=group)
    # The second step broadcasts the new order of the buckets from inside the compiled call.
    return gradients(torch.compile(model, backend="eager"), steps=3)


def a_collective_in_a_graph_break(group):
    def step(tensor):
        work = dist.all_reduce(doubled := tensor * 2, group=group, async_op=True)
        work.wait()
        return doubled + 1

    return torch.compile(step, backend="eager")(torch.ones(2)).tolist()


def built_in_hooks(group):
    results = []
    for hook in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
        model = DistributedDataParallel(torch.nn.Linear(3, 2), process_group=group)
        model._register_builtin_comm_hook(hook)
        results.append(gradients(model))
    assert results[0] != results[1]
    return results


def an_asynchronous_checkpoint(group):
    from torch.distributed import checkpoint

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(shared := [own], 0, group)
        where = {"checkpoint_id": shared[0], "process_group": group}
        checkpoint.async_save({"weights": torch.arange(4.0)}, **where).result()
        checkpoint.load(loaded := {"weights": torch.zeros(4)}, **where)
        dist.barrier(group)
    return loaded["weights"].tolist()


def a_monitored_barrier(group):
    return dist.monitored_barrier(group), dist.monitored_barrier(group, timedelta(seconds=PATIENCE), True)


def a_tensor_listed_twice(group):
    tensors = [torch.ones(3), torch.ones(100_000)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for tensor in tensors:
            dist.all_reduce_coalesced([tensor, tensor], group=group)
    return [tensor.unique().item() for tensor in tensors]


def an_expanded_tensor(group):
    # With room behind its one element, where Gloo writes the other three.
    tensor = torch.full((4,), dist.get_rank() + 1.0)[:1].expand(4)
    dist.broadcast(tensor, 1, group)
    return tensor.tolist()


def tensors_without_data_need_no_peer(group):
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(2, device="meta"), group=group)
        with torch._subclasses.FakeTensorMode():
            dist.all_reduce(torch.ones(2), group=group)
            dist.broadcast(torch.ones(2), 0, group, async_op=True).wait()
    return sum_of_ranks(group=group)


def a_dispatch_mode_sees_each_call(group):
    from torch.distributed.tensor.debug import CommDebugMode

    own, gathered = torch.ones(2), torch.zeros(4)
    with CommDebugMode() as mode:
        dist.all_reduce(own, group=group, async_op=True).wait()
        dist.broadcast(own, 0, group)
        dist.all_gather(list(gathered.chunk(2)), own, group)
        dist.all_to_all_single(own, own * dist.get_rank(), group=group)
    counts = {str(operator): count for operator, count in mode.get_comm_counts().items()}
    assert len(counts) == 4
    return counts, own.tolist(), gathered.tolist()


def a_handle_tells_its_state(group):
    work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
    eventually(work.is_completed)
    if dist.get_rank():
        return dist.send(work.result()[0], 0, group)
    tensor = torch.zeros(2)
    return dist.recv(tensor, group=group), tensor.tolist()


def on(backend, case):
    group = dist.new_group(backend=backend)
    try:
        return case(group)
    finally:
        dist.barrier()
        dist.destroy_process_group(group)


def has_meta_kernels():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta")


@pytest.mark.parametrize(
    "case",
    [
        compiled_ddp,
        a_collective_in_a_graph_break,
        built_in_hooks,
        an_asynchronous_checkpoint,
        a_monitored_barrier,
        a_tensor_listed_twice,
        an_expanded_tensor,
        tensors_without_data_need_no_peer,
        a_dispatch_mode_sees_each_call,
        a_handle_tells_its_state,
    ],
    ids=lambda function: function.__name__,
)
def test_the_result_is_gloos(two, case):
    if case is tensors_without_data_need_no_peer and not two[0].run(has_meta_kernels):
        pytest.skip("this release of torch cannot do it on Gloo")
    assert two.run(on, "rankup", case) == two.run(on, "gloo", case)


def backends_and_sum(group):
    names = {device.type: group._get_backend(device).name() for device in group._device_types}
    return names, sum_of_ranks(group=group)


@needs_dispatcher
@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:rankup", "cuda:gloo,cpu:rankup"])
def test_a_mixed_group_keeps_its_other_backend(two, backend):
    names = dict(part.split(":") for part in backend.split(","))
    assert two.run(on, backend, backends_and_sum) == [(names, 1)] * 2


def sum_in_a_split():
    group = dist.split_group(split_ranks=[[0, 2]])
    return None if group == dist.GroupMember.NON_GROUP_MEMBER else sum_of_ranks(group=group)


@needs_dispatcher
@pytest.mark.skipif(torch.__version__ < "2.15", reason="older releases split only groups bound to a GPU")
def test_a_group_splits(make_ranks):
    assert make_ranks(3).join().run(sum_in_a_split) == [2, None, 2]
