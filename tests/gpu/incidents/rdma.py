"""Incidents on RoCE, where a needless fall-back to TCP would cost most of a cluster's speed."""

from tests.gpu.incidents.stage import (
    LOGGED,
    SCRIPTS,
    assert_explained,
    assert_fails,
    assert_hangs,
    assert_repaired,
    assert_trained,
    repairs_in,
)
from tests.gpu.simulator import Card, Machine
from tests.support.mpi import MPI_SETTINGS, reaching

STATUS_12 = r"status=(IBV_WC_RETRY_EXC_ERR\(12\)|12)"


def with_cards(stage, *cards, **options):
    """A host with one GPU for each list of cards."""
    hosts = stage.hosts(len(cards))
    return [
        stage.install(host, Machine(1, cards=own), **options) for host, own in zip(hosts, cards, strict=True)
    ]


def place(rank):
    return "--nnodes=2", "--master-addr=node0", "--nproc-per-node=1", f"--node-rank={rank}"


def under_torchrun(nodes, *script):
    return [(node, ("torchrun", *place(rank), *script)) for rank, node in enumerate(nodes)]


def start_alone(stage, launches, env=LOGGED):
    return [stage.start(node, *command, env=env) for node, command in launches]


def assert_fails_on_node_1(processes, pattern, cause):
    """Gives the symptom, and ends the job."""
    symptom = assert_fails(processes[1], pattern)
    assert_explained({cause}, *processes)
    processes[0].close()
    return symptom


def wrong_gid(stage):
    """NCCL_IB_GID_INDEX=3, where one host's GID has moved to index 5"""
    nodes = with_cards(stage, [Card()], [Card(addresses=("link-local", "empty", "routed"))])
    launches, env = under_torchrun(nodes, "with_torchrun.py"), {**LOGGED, "NCCL_IB_GID_INDEX": "3"}
    symptom = assert_fails_on_node_1(
        start_alone(stage, launches, env), r"ibv_modify_qp failed with \d+", "ib-config"
    )

    processes, reports = stage.with_rankup(*launches, env=env)
    assert_trained(processes, ranks=2)
    stage.assert_on_rdma(processes)
    return symptom, assert_repaired(processes, reports, {"ib-config"}, "NCCL_IB_GID_INDEX=5") + "; on RDMA"


def dead_card(stage):
    """One of a host's two cards looks ACTIVE, and loses all traffic"""
    nodes = with_cards(stage, [Card(), Card()], [Card(silent=True), Card()])
    launches = under_torchrun(nodes, "with_torchrun.py")
    symptom = assert_fails_on_node_1(start_alone(stage, launches), STATUS_12, "ib-link-error")

    processes, reports = stage.with_rankup(*launches, env=LOGGED)
    assert_trained(processes, ranks=2)
    stage.assert_on_rdma(processes)
    return symptom, assert_repaired(
        processes, reports, {"ib-link-error"}, "NCCL_IB_HCA==mlx5_1:1"
    ) + "; on RDMA"


def passing_error(stage):
    """The first transfer after the launch is lost, and no other"""
    nodes = with_cards(stage, [Card()], [Card(fails_once=True)])
    launches = under_torchrun(nodes, "with_torchrun.py")
    symptom = assert_fails_on_node_1(start_alone(stage, launches), STATUS_12, "ib-link-error")

    nodes[1].fail_once(0)
    processes, reports = stage.with_rankup(*launches, env=LOGGED)
    # So the error struck the preflight: the job would have died of it.
    assert_trained(processes, ranks=2)
    stage.assert_on_rdma(processes)
    outcome = {report["status"] for report in reports}, repairs_in(reports)
    assert outcome == ({"ok"}, ""), f"{outcome}:\n{processes[0].stderr}"
    return symptom, "changes nothing; on RDMA"


def card_dies(stage):
    """A card's port goes down in mid-job; there is a spare node"""
    nodes = with_cards(stage, [Card()], [Card()], [Card()])
    failing = start_alone(
        stage, under_torchrun(nodes[:2], "with_checkpoints.py", stage.directory / "alone.pt")
    )
    failing[0].wait_for("saved step 5")
    nodes[1].kill_card(0)
    symptom = assert_fails_on_node_1(failing, STATUS_12, "ib-link-error")

    nodes[1].revive_card(0)
    script = ("with_checkpoints.py", stage.directory / "recovered.pt")
    first, broken, spare = (
        stage.start_rankup(node, "--recover", *flags, *script)
        for node, flags in zip(nodes, [place(0), place(1), (*place(0)[:-1], "--spare")], strict=True)
    )
    first.wait_for("saved step 5")
    nodes[1].kill_card(0)
    reports = stage.reports([first, spare])
    assert_trained([first, spare], ranks=2)
    stage.assert_on_rdma([first, spare])
    assert "rank 1 goes on from step" in spare.stdout, spare.output
    attempts = [(each["cause"], each["hosts"], each["nodes"]) for each in reports[0]["attempts"]]
    expected = [("ib-link-error", ["node1"], ["node0", "node1"]), ("healthy", [], ["node0", "node2"])]
    assert (attempts, repairs_in(reports), broken.wait()) == (expected, "", 75), (
        f"{attempts}:\n{first.stderr}"
    )
    return symptom, "the spare takes node1's place; no setting changes; on RDMA"


def silent_hang(stage):
    """mpiexec on NCCL 2.27 without torch, where one card loses all traffic"""
    nodes = with_cards(stage, [Card()], [Card(silent=True)], torch=False, nccl="2.27.7")
    hosts = ("-H", "node0,node1", *reaching(nodes[1], stage.directory))
    command = ("mpiexec", "-n", 2, *hosts, "python", SCRIPTS / "with_mpi.py")

    hanging = stage.start(nodes[0], *command, env=MPI_SETTINGS)
    hanging.wait_for("is summing", times=2)
    assert_hangs(hanging)
    hanging.close()
    nodes[1].kill_processes()

    process = stage.start_rankup(
        nodes[0], "--stall-after=5", "--kill-after=15", "--", *command, env=MPI_SETTINGS
    )
    finding = stage.reports([process])[0]["findings"][0]
    named = finding["cause"], finding["hosts"], set(map(frozenset, finding["pairs"]))
    assert named == ("ib-link-error", ["node0", "node1"], {frozenset(["node0", "node1"])}), (
        f"{named}:\n{process.output}"
    )
    return "hangs without a word", "names ib-link-error between node0 and node1"


INCIDENTS = (wrong_gid, dead_card, passing_error, card_dies, silent_hang)
