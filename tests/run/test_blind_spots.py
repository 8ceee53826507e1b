"""What rankup cannot see, it says."""


def test_a_blind_spot_is_said_once_and_kept_in_the_report(runs, tmp_path):
    (tmp_path / "job.py").write_text(
        "from _rankup_inprocess.line import report_blind_spot\nreport_blind_spot('lamp', 'The lamp is out.')"
    )
    node = runs.node("--no-check", "--nproc-per-node=2", "job.py")
    report = runs.report(node)
    assert (report["status"], report["facts"]["blind spots"]) == ("ok", "The lamp is out.")
    assert node.stderr.count("The lamp is out.") == 1
