"""Tests a job's machines before it starts, and proves the smallest repair for what would stop it.

Node 0 decides and every node acts. Each node has a `handler` for a fixed set of `messages`, and accepts only
the `changes` on a fixed list. By `rpc`, node 0 (`plan`) has them

1. survey their hosts into an `inventory`, for the `static_checks`: `host_checks` and `cross_checks`;
2. dial each other where the backend will listen (`network`, over `mesh` and `echo`);
3. run real collectives (`trial`), on the test ranks of `rankup.probe` (`prober`, `collectives`);
4. after a failure, `locate` the hosts at fault, and `search` the `candidates` for the cheapest that are
   earned, all within one `deadline`;
5. in `check`, after a pass, time the job's `parts` (`timing`, `workloads`) in a `comparison` with their
   peers, which `weak_parts` puts into words.

Steps 1 and 2 only raise suspicions, which order the search and explain its result (`trial_cause`). The trial
decides: `backend_check` holds that rule for one backend, and `decision` joins the backends into one report.
The `health_checks` look for `symptoms` in what the hardware and the disks say of themselves. They only warn,
unless a rank's GPU must be reset.
"""

from rankup.preflight.session import Preflight, check, preflight

__all__ = ["Preflight", "check", "preflight"]
