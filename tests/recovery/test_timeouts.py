"""Under --recover, the script's own timeout says when a stall ends the attempt."""

import pytest

from rankup.cli.run import build_parser
from rankup.launchers import choose, restarts
from tests.support.runs import EVALUATING_JOB


def settings_for(*flags):
    args, unknown = build_parser().parse_known_args([*flags, str(EVALUATING_JOB)])
    return restarts.settle(args, choose.for_script(args, unknown, args.words))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), (30, None, False)),
        (("--recover",), (30, None, True)),
        (("--recover", "--kill-after=never"), (30, None, False)),
        (("--stall-after=never", "--kill-after=5"), (None, 5, True)),
    ],
)
def test_the_limits_that_the_flags_give(flags, expected):
    settings = settings_for(*flags)
    assert (settings.announce_after, settings.kill_after, settings.obeys_timeouts) == expected


@pytest.mark.parametrize("text", ["forever", "inf", "0"])
def test_no_other_word_turns_a_limit_off(capsys, text):
    with pytest.raises(SystemExit):
        settings_for(f"--kill-after={text}")
    assert "must be a number of seconds" in capsys.readouterr().err


@pytest.mark.slow
def test_a_gloo_group_that_times_out_restarts_the_job_and_the_late_rank_is_blamed(runs):
    node = runs.node("--recover", "--no-check", "--nproc-per-node=2", EVALUATING_JOB, 8)
    attempts = [(each["cause"], each["ranks"]) for each in runs.report(node)["attempts"]]
    assert (node.wait(), attempts) == (0, [("rank-stalled", [1]), ("healthy", [])]), node.output
