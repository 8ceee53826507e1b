"""What `rankup check` reads from a healthy GPU machine."""

import json

import pytest

from tests.support.processes import rankup_on

pytestmark = pytest.mark.gpu


@pytest.mark.one_torch
def test_nvml_shows_the_gpus_that_cuda_does(node, start):
    script = """
import json, torch
from rankup.host import gpus
found = gpus.read()
by_nvml = [(gpu.uuid, gpu.name, gpu.bus_id, gpu.fault) for gpu in found.devices]
by_cuda = []
for each in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    bus_id = f"{each.pci_domain_id:04x}:{each.pci_bus_id:02x}:{each.pci_device_id:02x}.0"
    by_cuda.append((f"GPU-{each.uuid}", each.name, bus_id, ""))
print(json.dumps([found.error, found.cuda // 1000 >= int(torch.version.cuda[:2]), by_nvml, by_cuda]))
"""
    process = start(node.python, "-c", script, host=node)
    assert process.wait() == 0, process.output
    error, driver_is_new_enough, by_nvml, by_cuda = json.loads(process.stdout)
    assert (error, driver_is_new_enough, len(by_cuda)) == ("", True, node.gpus)
    assert [gpu for gpu in by_cuda if gpu not in by_nvml] == []


def test_every_gpu_passes_the_trial_on_nccl(node, start):
    process = start(*rankup_on(node), "check", "--json", "--backend=nccl", host=node)
    assert process.wait() == 0, process.output
    report = json.loads(process.stdout)
    outcomes = {check["name"]: check["outcome"] for check in report["checks"]}
    assert (outcomes["GPU driver"], outcomes["all-reduce on NCCL"]) == ("ok", "ok")
    assert report["facts"]["ranks"] == str(node.gpus)
    assert report["hosts"][0]["facts"]["NCCL"].startswith("2.")
    assert bool(report["links"]) == (node.gpus > 1)
