import pickle
import random
import signal
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from amp_recipes.incident import AuditReport
from amp_recipes.reporting import read_incidents
from tests.reporting.scripted import Board, bad_batch_at_every_step, incident, run, said, skipped


class UnreachableLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise ConnectionError("the tracking server is down")


def every_kind_of_record(reporter, step):
    reporter.status(step, skipped(step, loss_scale=2.0, fp32_modules={"layer": "all"}))
    reporter.audit(step, AuditReport({"layer": 8.0}, 0.0))
    bad_batch_at_every_step(reporter, step)


def complaints(caplog):
    return [line for line in said(caplog) if "could not write" in line]


@contextmanager
def files_limited_to(size):
    """A simulated full disk: the kernel cuts a write short at this size, and fails the next."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failing_logger_is_named_once_and_the_others_go_on(tmp_path, caplog):
    good = TensorBoardLogger(tmp_path)
    trainer = run(tmp_path, every_kind_of_record, steps=3, logger=[UnreachableLogger(tmp_path, name="bad"), good])
    (complaint,) = complaints(caplog)
    assert "UnreachableLogger" in complaint and "the tracking server is down" in complaint
    assert Board(good.log_dir).curve("amp/skipped_batches")[-1] == (2, 3)
    assert len(read_incidents(trainer.log_dir)) == 3


def test_a_directory_that_cannot_be_made_does_not_end_training(tmp_path, caplog):
    (tmp_path / "a file").touch()
    trainer = run(tmp_path / "a file" / "logs", every_kind_of_record, steps=7, save_batches=5)
    assert trainer.global_step == 7
    assert len(complaints(caplog)) == 3  # the batches, the log and the history
    assert "kept in guard.incidents" in said(caplog)[-1]


def test_the_log_goes_on_whole_when_a_full_disk_has_room_again(tmp_path, caplog):
    log = tmp_path / "incidents.jsonl"

    def each_step(reporter, step):
        if step in (1, 2):
            with files_limited_to(log.stat().st_size + 50):
                bad_batch_at_every_step(reporter, step)
        else:
            bad_batch_at_every_step(reporter, step)

    run(tmp_path, each_step, steps=4, save_batches=4)
    assert read_incidents(log) == [incident(0), incident(3)]
    assert sorted(path.name[-8:] for path in tmp_path.glob("batch*")) == ["step0.pt", "step3.pt"]
    assert len(complaints(caplog)) == 3


def test_a_logger_without_a_directory_leaves_the_log_in_the_root_directory(tmp_path, caplog):
    run(tmp_path, every_kind_of_record, logger=True, fast_dev_run=True)
    assert read_incidents(tmp_path) == [incident(0)]
    assert not complaints(caplog)


def test_reporting_draws_no_random_numbers(tmp_path):
    def generators():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

    def each_step(reporter, step):
        before = generators()
        every_kind_of_record(reporter, step)
        reporter.close()
        assert generators() == before

    run(tmp_path, each_step, save_batches=1, logger=[TensorBoardLogger(tmp_path), CSVLogger(tmp_path, name="csv")])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer dies
@pytest.mark.parametrize("make_logger", [CSVLogger, TensorBoardLogger])
def test_records_that_a_full_disk_refused_do_not_fail_lightnings_last_flush(tmp_path, caplog, make_logger):
    with ExitStack() as until_the_end:

        def each_step(reporter, step):
            if step == 1:
                until_the_end.enter_context(files_limited_to(100))
            every_kind_of_record(reporter, step)

        trainer = run(tmp_path, each_step, steps=4, logger=make_logger(tmp_path))
    assert trainer.state.finished
    (complaint,) = (line for line in complaints(caplog) if make_logger.__name__ in line)
    assert "File too large" in complaint
