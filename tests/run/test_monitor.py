"""What the agent learns of real ranks, and what it tells of them."""

import asyncio
import os
import signal
import threading

import pytest

from rankup.agent import ranks, tree
from rankup.agent.stopping import StopReason
from rankup.job.events import BlindSpot, Heartbeat
from tests.run.local_group import running

CHANNEL = "from _rankup_inprocess import channel\n"


def still(heartbeat):
    return max((each.still for each in heartbeat.waits), default=0.0)


async def test_an_exception_is_told_once_and_its_rank_is_held_until_the_end(tmp_path, capfd):
    async with running(tmp_path, r"raise ValueError('no \udcff file')") as job:
        (failure,) = await job.until(job.failures)
        assert (failure.how, failure.rank, failure.fatal) == ("raised", 0, True)
        assert failure.traceback.endswith("ValueError: no \udcff file\n")
        assert (job.states(), len(job.group.pids())) == (["dead"], 1)
        job.group.expect_end()
        await job.until(lambda: not job.group.pids())
    assert job.failures() == [failure]
    assert "Traceback" not in capfd.readouterr().err
    assert (tmp_path / "logs/rankup.log").read_bytes() == failure.log_line.encode(errors="replace")


async def test_once_rankup_has_given_up_a_rank_prints_its_own_traceback(tmp_path, capfd):
    async with running(tmp_path, "hold(); 1 / 0") as job:
        job.group.give_up()
        job.touch()
        printed = []
        await job.until(
            lambda: printed.append(capfd.readouterr().err) or "ZeroDivisionError" in "".join(printed)
        )
        await job.until(lambda: job.states() == ["dead"])


async def test_a_crash_has_its_stack_and_gets_its_status_from_the_launcher(tmp_path):
    script = """
        if rank == 0:
            print("last words", flush=True)
            open("pid", "w").write(str(os.getpid()))
            def crash(): ctypes.string_at(0)
            crash()
        hold()
        from _rankup_inprocess import channel
        for _ in range(2):
            channel.call({"kind": "reaped", "pid": int(open("pid").read()), "status": -11, "local_rank": 0})
        """
    async with running(tmp_path, script, ranks=2) as job:
        await job.until(job.failures)
        job.touch()
        await job.until(lambda: job.states() == ["dead", "finished"])
    # The shell may reap it before the agent can read its status.
    assert [each.how for each in job.failures()] in (["exited"], ["vanished", "exited"])
    failure = job.failures()[-1]
    assert (failure.status, failure.fatal, failure.logs[0].text) == (-signal.SIGSEGV, True, "last words\n")
    assert "in crash" in failure.traceback


async def test_a_stopped_rank_is_seen_as_such_until_it_goes_on(tmp_path):
    async with running(tmp_path, "hold()") as job:
        (pid,) = await job.until(job.group.pids)
        os.kill(pid, signal.SIGSTOP)
        await job.until(lambda: job.states() == ["stopped"])
        (snapshot,) = await job.group.snapshots()
        assert (snapshot.state, snapshot.answered) == ("stopped", False)
        os.kill(pid, signal.SIGCONT)
        await job.until(lambda: job.states() == ["running"])


async def test_a_rank_without_process_groups_that_stands_at_one_line_is_told_of(tmp_path):
    async with running(tmp_path, "ctypes.PyDLL(None).sleep(600)") as job:
        await job.until(lambda: any(still(each) >= 2 for each in job.told(Heartbeat)))


async def test_a_loop_around_one_long_call_moves_only_when_its_step_does(tmp_path):
    os.mkfifo(tmp_path / "steps")
    steps = os.open(tmp_path / "steps", os.O_RDWR)
    script = """
        steps = os.open("steps", os.O_RDONLY)
        for batch in range(100):
            os.read(steps, 1)
        """
    async with running(tmp_path, script) as job:
        await job.until(lambda: any(still(each) for each in job.told(Heartbeat)))
        job.events.clear()
        os.write(steps, b".")
        await asyncio.sleep(0.1)  # so that no heartbeat finds it between two calls
        await job.until(lambda: any(each.code and not still(each) for each in job.told(Heartbeat)))
    os.close(steps)


async def test_watching_a_rank_that_stands_still_keeps_none_of_its_objects_alive(tmp_path):
    script = """
        import weakref
        def main():
            step, tensor = 0, set()
            alive = weakref.ref(tensor)
            os.open("pipe", os.O_RDONLY)
            del tensor
            mark("kept" if alive() is not None else "freed")
        main()
        """
    os.mkfifo(tmp_path / "pipe")
    async with running(tmp_path, script) as job:
        await job.until(lambda: any(still(each) for each in job.told(Heartbeat)))
        (tmp_path / "pipe").write_text("")
        await job.until(lambda: job.states() == ["finished"])
    assert job.has("freed")


async def test_a_blind_spot_is_told_once(tmp_path):
    async with running(tmp_path, CHANNEL + "channel.report_blind_spot('lamp', 'It is out.')", ranks=2) as job:
        await job.until(lambda: job.states() == ["finished"] * 2)
    assert (job.told(BlindSpot), set(job.group.blind_spots)) == ([BlindSpot("It is out.")], {"lamp"})


@pytest.mark.parametrize("message", [{"kind": "new"}, {"kind": "reaped", "pid": "one"}, []])
async def test_a_message_outside_the_protocol_is_an_internal_error_and_costs_nothing(tmp_path, message):
    async with running(tmp_path, f"{CHANNEL}assert channel.call({message}) == {{}}", errors=1) as job:
        await job.until(lambda: job.states() == ["finished"])


async def test_a_fault_of_ours_in_a_rank_keeps_its_traceback(tmp_path):
    script = "sys.modules['_rankup_inprocess.stacks'].outline = lambda _: 1 / 0; mark('broken'); hold()"
    async with running(tmp_path, script, errors=1) as job:
        while not job.has("broken"):
            await asyncio.sleep(0.02)
        await job.until(lambda: job.errors)
        job.touch()
    assert "in heartbeat" in str(job.errors[0])
    assert "ZeroDivisionError" in job.told(BlindSpot)[0].text


async def test_files_and_the_process_table_are_read_off_the_loop(tmp_path, monkeypatch):
    on_the_loop = []

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            if threading.current_thread() is threading.main_thread():
                on_the_loop.append(name)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    for place in ((tree, "descendants"), (tree, "read_stat")):
        watch(*place)
    for place in ((ranks, "read_details"), (os, "listdir"), (os, "pread"), (os, "open"), (os, "fstat")):
        watch(*place)
    async with running(
        tmp_path, "hold(); [hold, lambda _: 1 / 0, os._exit][rank](3 if rank else 'never')", 3
    ) as job:
        await job.until(lambda: len(job.group.pids()) == 3)
        job.touch()
        await job.until(lambda: len(job.failures()) >= 2)
        await job.group.snapshots()
        await job.group.nccl_excerpts()
        await job.group.stop(StopReason.JOB_ENDS, culprits=[1])
    assert on_the_loop == []
