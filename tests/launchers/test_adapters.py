"""Each adapter against its launcher's documented flags and variables. tests/integration has the real ones."""

import os
import sys

import pytest

from rankup.cli.run import build_parser
from rankup.errors import UsageError
from rankup.host import gpus
from rankup.launchers import choose, mpirun, words
from rankup.launchers.launcher import Placement
from rankup.launchers.schedulers import first_host

SLURM_STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "0",
}
TASK_PER_GPU = {"SLURM_STEP_NUM_TASKS": "20", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_PROCID": "19"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Eight GPUs, a script, and every launcher on the PATH."""
    monkeypatch.setattr(gpus, "visible_count", lambda: 8)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import torch")
    for name in ("accelerate", "deepspeed", "mpirun", "srun", "python", "torchrun", "vllm", "sglang"):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.fixture
def launcher(monkeypatch):
    def choose_for(line, **env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        options, dashes, command = line.partition("-- ")
        args = build_parser().parse_args(options.split())
        return (
            choose.for_command(args, command.split()) if dashes else choose.for_script(args, [], args.words)
        )

    return choose_for


def shape(launcher):
    spec = launcher.spec
    return spec.nnodes, spec.node_rank, spec.nproc, spec.master_addr


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[007-009,012],login", "gpu007"), ("r[1,2]n[03-04]-ib,x[1]", "r1n03-ib")],
)
def test_the_first_host_of_a_slurm_list(hostlist, first):
    assert first_host(hostlist) == first


def test_a_slurm_task_with_a_node_to_itself_starts_a_rank_for_each_gpu(launcher):
    torchrun = launcher("train.py", **SLURM_STEP)
    assert shape(torchrun) == (3, 2, 8, "gpu07")
    port = torchrun.spec.master_port
    argv = torchrun.command(Placement(2, port, nnodes=3)).argv
    assert {"--nnodes=3", "--node-rank=2", "--nproc-per-node=8", f"--rdzv-endpoint=gpu07:{port}"} < set(argv)
    assert launcher("train.py", SLURM_STEP_ID="1").spec.master_port != port


@pytest.mark.parametrize(("visible", "local_rank"), [(8, "3"), (1, "0")])
def test_a_slurm_task_for_each_gpu_gets_torchs_variables(launcher, monkeypatch, visible, local_rank):
    monkeypatch.setattr(gpus, "visible_count", lambda: visible)
    command = launcher("train.py", **{**SLURM_STEP, **TASK_PER_GPU, "SLURM_LOCALID": "3"}).command(
        Placement(19, 5)
    )
    assert command.argv == [sys.executable, "-u", "train.py"]
    assert command.env == {
        "RANK": "19",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu07",
        "MASTER_PORT": "5",
    }


@pytest.mark.parametrize(
    ("gpus_per_task", "visible", "local_ranks"),
    [("2", 2, "0000"), ("a100:2", 2, "0000"), ("1", 4, "0123"), ("", 2, "0101"), ("", 0, "0123")],
    ids=["two of its own", "named by type", "not bound", "shared", "no GPUs"],
)
def test_local_rank_is_a_gpu_that_the_task_sees(launcher, monkeypatch, gpus_per_task, visible, local_ranks):
    monkeypatch.setattr(gpus, "visible_count", lambda: visible)
    step = {**SLURM_STEP, **TASK_PER_GPU, "SLURM_GPUS_PER_TASK": gpus_per_task}
    tasks = [launcher("train.py", **{**step, "SLURM_LOCALID": str(index)}) for index in range(4)]
    assert "".join(task.command(Placement(19, 5)).env["LOCAL_RANK"] for task in tasks) == local_ranks


@pytest.mark.parametrize("by_hand", [{"SLURM_PTY_PORT": "1"}, {"SLURM_STEP_ID": "4294967290"}])
def test_an_interactive_shell_is_no_task(launcher, by_hand):
    assert shape(launcher("train.py", **{**SLURM_STEP, **by_hand})) == (1, 0, 1, "127.0.0.1")


def test_flags_beat_the_scheduler(launcher):
    assert shape(launcher("--nnodes 2 --master-addr a train.py", **SLURM_STEP)) == (2, 0, 1, "a")


def test_an_mpi_that_does_not_name_its_first_host_needs_master_addr(launcher):
    with pytest.raises(UsageError, match="set MASTER_ADDR"):
        launcher("train.py", **OPEN_MPI)
    assert shape(launcher("train.py", MASTER_ADDR="a")) == (8, 5, 1, "a")


def test_stray_variables_outside_a_pod_do_not_count(launcher):
    stray = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "a"}
    assert shape(launcher("train.py", **stray)) == (1, 0, 1, "127.0.0.1")
    assert shape(launcher("train.py", KUBERNETES_SERVICE_HOST="x")) == (4, 1, 8, "a")


def test_accelerates_flags_beat_its_default_config(launcher, tmp_path):
    (tmp_path / "accelerate.d/accelerate").mkdir(parents=True)
    (tmp_path / "accelerate.d/accelerate/default_config.yaml").write_text(
        "num_machines: 2\nnum_processes: 8\nmain_process_ip: a\nmain_process_port: null\ngpu_ids: 4,5,6,7\n"
    )
    line = "-- accelerate launch --multi_gpu --machine-rank 1 train.py --num_machines 9"
    accelerate = launcher(line, HF_HOME="accelerate.d")
    assert (shape(accelerate), accelerate.gpus) == ((2, 1, 4, "a"), "4,5,6,7")
    assert accelerate.command(Placement(1, 29500)).argv == line.split()[1:]
    assert accelerate.command(Placement(1, 5)).argv[-4:-2] == ["--main_process_port=5", "train.py"]


def test_a_config_file_that_cannot_be_read_is_named(launcher):
    with pytest.raises(UsageError, match=r"absent\.yaml"):
        launcher("-- accelerate launch --config_file absent.yaml train.py")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (1, 0, 8, "127.0.0.1")),
        ("--include localhost:2,3", (1, 0, 2, "127.0.0.1")),
        ("-H hosts --no_ssh --node_rank 1 --exclude b@c:0", (2, 1, 3, "a")),
        ("-H hosts --no_ssh --node_rank=0 --num_nodes 2 --num_gpus 1", (2, 0, 1, "a")),
        ("-H hosts", (1, 0, 4, "127.0.0.1")),
    ],
)
def test_deepspeed(launcher, tmp_path, options, expected):
    (tmp_path / "hosts").write_text("# ours\na slots=4\nb slots=4\nc slots=4\n")
    assert shape(launcher(f"-- deepspeed {options} train.py")) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--dist-url tcp://a:9 --world-size 2 --rank 1", (2, 1, 8, "a")),
        (
            "--dist_master_addr a --dist_master_port 9 --dist_world_size 3 --dist_rank 2 --ngpu 4",
            (3, 2, 4, "a"),
        ),
        ("--dist-url tcp://a:9 --world-size 8", (1, 0, 8, "127.0.0.1")),
    ],
)
def test_a_script_that_spawns_its_own_ranks(launcher, arguments, expected):
    assert shape(launcher(f"-- python train.py {arguments}")) == expected


def test_node_flags_reach_a_command_as_variables(launcher):
    command = launcher("--nnodes 2 --node-rank 1 --master-addr a -- python train.py").command(
        Placement(1, 29500, nnodes=2)
    )
    assert command.env == {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("before", "goes_inside"),
    [
        ("mpirun -np 2 -x env --mca btl self --bind-to none", False),
        ("mpirun -H localhost:2", False),
        ("mpirun -H a:2,b:2 --oversubscribe", True),
        ("srun -J test -N2 --gres gpu:8", True),
    ],
)
def test_rankup_goes_inside_a_launcher_whose_ranks_are_out_of_reach(before, goes_inside):
    rewritten = mpirun.with_rankup_inside([*before.split(), "python", "train.py"], ["--no-fix"])
    inside = [sys.executable, "-m", "rankup", "run", "--no-fix", "--"]
    assert rewritten == ([*before.split(), *inside, "python", "train.py"] if goes_inside else None)


def test_a_job_without_torch_is_not_probed_with_it(tmp_path):
    (tmp_path / "chain.py").write_text("import chainermn")
    commands = (["python", "train.py"], ["python", "chain.py"], ["true"])
    assert [words.may_use_torch(argv) for argv in commands] == [True, False, False]


def test_a_shell_script_may_start_torch():
    assert words.may_use_torch(["sh", "train.sh"])


@pytest.mark.parametrize(
    ("line", "nodes", "chosen"),
    [
        ("vllm serve model", (1, 0, 1), "0"),
        ("vllm serve model -tp 2 --pipeline_parallel_size=2", (1, 0, 4), "0,1,2,3"),
        ("python -m vllm.entrypoints.openai.api_server -tp 2 --device-ids 5,7", (1, 0, 2), "5,7"),
        ("vllm serve model -tp 2 -dp 8 -dpl 2 --headless", (1, 0, 4), "0,1,2,3"),
        ("vllm serve model -tp 2 -dp 4 --data-parallel-rank 3", (1, 0, 2), "0,1"),
        ("vllm serve model -tp 4 -pp 2 --nnodes 2 --node-rank 1 --master-addr head", (2, 1, 4), "0,1,2,3"),
        ("vllm serve model -tp 16 --distributed-executor-backend ray", (1, 0, 8), ""),
        ("vllm serve --config server.yaml -pp 1", (1, 0, 2), "0,1"),
        ("python -m sglang.launch_server --tp 2 --base-gpu-id 1 --gpu-id-step 2", (1, 0, 2), "1,3"),
        ("sglang serve model --tp-size 2 --dp-size 2", (1, 0, 4), "0,1,2,3"),
        ("sglang serve model --tp 2 --dp 2 --enable-dp-attention", (1, 0, 2), "0,1"),
        ("sglang serve model --tp 4 --nnodes 2 --node-rank 1 --dist-init-addr head:5000", (2, 1, 2), "0,1"),
    ],
)
def test_a_servers_flags_give_its_nodes_and_its_gpus(launcher, tmp_path, line, nodes, chosen):
    (tmp_path / "server.yaml").write_text("\ufefftensor-parallel-size: 2\r\npipeline_parallel_size: 4\r\n")
    server = launcher(f"-- {line}")
    assert (shape(server)[:3], server.gpus) == (nodes, chosen)
    assert server.command(Placement(0, 1234)).argv == line.split()
    assert nodes[0] == 1 or (
        server.spec.master_addr == "head" and server.spec.master_port not in (5000, 29501)
    )


def test_a_server_counts_among_the_visible_gpus(launcher):
    assert launcher("-- vllm serve model -tp 2 --device-ids 0,2", CUDA_VISIBLE_DEVICES="4,5,6").gpus == "4,6"


@pytest.mark.parametrize(
    ("flags", "says"),
    [("-tp two", "--tensor-parallel-size must be a whole number"), ("--config none.yaml", "cannot read")],
)
def test_a_servers_bad_flag_is_named(launcher, flags, says):
    with pytest.raises(UsageError, match=says):
        launcher(f"-- vllm serve model {flags}")
