import logging
import os
import signal
import time
import traceback
from pathlib import Path

logger = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, rank, port):
        import torch.distributed as dist

        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.rank, self.dist = rank, dist

    def event_loop_normal(self):
        while True:
            requests = [list(Path("requests").iterdir()) if self.rank == 0 else None]
            self.dist.broadcast_object_list(requests)
            for request in requests[0]:
                self.run_batch(request)
            if not requests[0]:
                self.maybe_sleep_on_idle()

    def run_batch(self, request):
        if self.rank == 1 and request.name == "raise":
            raise ValueError("bad sampling parameter")
        if self.rank == 0 and request.name != "again-and-again":
            request.unlink()
        time.sleep(0.02)

    def maybe_sleep_on_idle(self):
        time.sleep(0.02)


def run_scheduler_process(tp_rank, port):
    try:
        Scheduler(tp_rank, port).event_loop_normal()
    except Exception:
        logger.error(f"Scheduler hit an exception: {traceback.format_exc()}")
        os.kill(os.getppid(), signal.SIGQUIT)
        time.sleep(9999)
