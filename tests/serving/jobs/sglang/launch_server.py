"""SGLang's process tree and loop, acted out with its names. Requests come as for jobs/server.py."""

import multiprocessing
import os
import signal
import socket

if __name__ == "__main__":
    from sglang.srt.managers.scheduler import run_scheduler_process

    def kill_process_tree(*_):
        for pid in (*(each.pid for each in schedulers), os.getpid()):
            os.kill(pid, signal.SIGKILL)

    signal.signal(signal.SIGQUIT, kill_process_tree)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process
    schedulers = [process(target=run_scheduler_process, args=(rank, port)) for rank in range(2)]
    for each in schedulers:
        each.start()
    signal.pause()
