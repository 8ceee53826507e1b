"""Tests a job's machines before it starts, and proves the smallest repair for what would stop it.

Node 0 thinks and every node acts. Each node runs an `agent`, which carries out a fixed set of `orders` and
accepts only the `changes` on a fixed list. Through its `crew`, node 0 has them

1. survey their hosts, which `host_checks` and `cross_checks` judge;
2. dial each other where the backend will listen (`network`, over `echo`);
3. run a real all-reduce (`trial`), in ranks forked from one import of torch (`prober`, `probe`);
4. after a failure, `search` the `candidates` for the smallest set with which the trial passes.

Steps 1 and 2 only raise suspicions, which order the search and explain its result. The trial decides:
`examination` holds that rule for one backend, and `inquiry` joins the backends into one report.
"""

from rankup.preflight.session import Preflight, check, preflight

__all__ = ["Preflight", "check", "preflight"]
