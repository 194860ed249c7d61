"""Two gloo processes on the loopback interface that run one scenario after another, since starting them is slow."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(seconds=20)
SCENARIO_SECONDS = 180  # the first one includes the imports
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


class Pair:
    def __init__(self):
        self._workers = []

    def run(self, scenario, *args, **kwargs):
        """Call `scenario(rank, ...)` on both ranks, in the working directory, and return the two results."""
        self._workers = self._workers or [_start(rank) for rank in range(2)]
        with tempfile.TemporaryDirectory() as folder:
            for _, pipe in self._workers:
                pipe.send((f"{folder}/store", os.getcwd(), scenario, args, kwargs))
            try:
                answers = [_answer(pipe) for _, pipe in self._workers]
            except BaseException:
                self.__exit__()
                raise
        if failures := [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(answers) if failure]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for result, _ in answers]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []


def _start(rank):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning", "transformers.trainer"])  # imported once, for all ranks and pairs
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(rank, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _answer(pipe):
    if not pipe.poll(SCENARIO_SECONDS):
        pytest.fail("A rank hangs.")
    return pickle.loads(pipe.recv_bytes())


def _serve(rank, pipe):
    import lightning  # noqa: F401  (it sets its logger's level)

    # With LOCAL_RANK set, Lightning takes the processes as given.
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK)
    faulthandler.enable(sys.stderr)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    gc.freeze()
    while True:
        store, folder, scenario, args, kwargs = pipe.recv()
        os.chdir(folder)
        dist.init_process_group("gloo", f"file://{store}", COLLECTIVE_TIMEOUT, world_size=2, rank=rank)
        try:
            answer = (scenario(rank, *args, **kwargs), None)
        except BaseException:
            answer = (None, traceback.format_exc())
        dist.destroy_process_group()
        gc.collect()  # DDP holds the group, whose connections must close for the other rank to notice
        pipe.send_bytes(pickle.dumps(answer))
