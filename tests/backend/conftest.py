import contextlib

import pytest

from tests.backend.ranks import Ranks


@pytest.fixture
def make_ranks(tmp_path_factory):
    """`make_ranks(3)` starts ranks on this machine; `make_ranks([host, host])` puts each on a test host."""
    with contextlib.ExitStack() as stack:

        def make(where, env=None):
            hosts = [None] * where if isinstance(where, int) else where
            return stack.enter_context(
                contextlib.closing(Ranks(hosts, tmp_path_factory.mktemp("ranks"), env))
            )

        yield make


@pytest.fixture(params=["auto", "tcp"], ids=["shm", "tcp"])
def transport(request):
    return {"RANKUP_TRANSPORT": request.param}
