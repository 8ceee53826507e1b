"""The sizes, bandwidths and flags of nccl-tests."""

import pytest

from rankup.bench import Plan
from rankup.cli import bench
from rankup.cli.main import main


def plan_of(*words):
    return bench._plan(bench.build_parser().parse_args(words))


def test_a_command_line_of_nccl_tests_is_understood():
    plan = plan_of("all_reduce_perf", "-b", "8", "-e", "1.5K", "-f", "8", "-g", "1", "-n", "5", "-d", "half")
    assert (plan.collective, plan.iterations, plan.dtype) == ("all_reduce", 5, "float16")
    assert plan.counts(2) == [4, 32, 256]


def test_a_fixed_step():
    assert plan_of("broadcast", "-b", "1M", "-e", "3MiB", "-i", "1M").counts(2) == [2**18, 2**19, 3 * 2**18]


def test_parts_are_multiples_of_16_bytes_and_empty_ones_are_left_out():
    plan = Plan("all_gather", smallest=8, largest=256)
    assert [plan.size(count, 3) for count in plan.counts(3)] == [48, 96, 240]


def test_tensors_are_on_the_gpu_beside_nccl():
    assert plan_of("reduce", "--backend", "NCCL", "--backend", "rankup").device == "cuda"
    assert plan_of("reduce", "--backend", "rankup").device == "cpu"


@pytest.mark.parametrize(
    ("collective", "algbw", "busbw"),
    [
        ("all_reduce", 1, 1.5),
        *((name, 4, 3) for name in ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")),
        *((name, 1, 1) for name in ("broadcast", "reduce", "sendrecv")),
    ],
)
def test_bandwidths_on_four_ranks(collective, algbw, busbw):
    point = Plan(collective).measurement("gloo", 250_000, 4, 0.001, 0)
    assert (point.time_us, point.algbw, point.busbw) == pytest.approx((1000, algbw, busbw))


def test_unchecked_values_are_not_called_right():
    assert Plan(checks=0).measurement("gloo", 1, 2, 1.0, 0).wrong is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("all_reduce -b 1M -e 1K", "-e (1024 bytes) must not be below -b"),
        ("all_reduce -b 0", "-b must be at least 1"),
        ("all_reduce -f 1", "-f must be at least 2"),
        ("all_reduce -n 0", "-n must be at least 1"),
        ("all_reduce -f 2 -i 1M", "give -f or -i, not both"),
        ("all_reduce -i 1", "more than 10000 sizes"),
        ("all_reduce -g 8", "use --nproc-per-node 8"),
        ("all_reduce -b lots", "must be a size such as"),
        ("broadcast -r 2 --nproc-per-node 2", "the ranks are 0 to 1"),
        ("all_gather -e 8 --nproc-per-node 2", "too small for all_gather on 2 ranks"),
        ("shuffle", "invalid choice"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(capsys, flags, message):
    try:
        status = main(["bench", *flags.split()])
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2
    assert message in capsys.readouterr().err
