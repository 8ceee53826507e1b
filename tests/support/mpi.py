"""Open MPI on test hosts."""

import shlex

# The tests run as root, with more ranks than cores.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def reaching(host, directory):
    """The options with which mpirun starts its daemon on `host`, through a script in place of ssh."""
    agent = directory / "rsh"
    # The first argument is the host's name.
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(host.command("sh", "-c", cwd=directory))} "$*"\n')
    agent.chmod(0o755)
    return "--mca", "plm_rsh_agent", agent
