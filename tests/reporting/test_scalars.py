import csv
import math

from lightning.pytorch.loggers import CSVLogger

from amp_recipes.incident import AuditReport, Cause, Status
from tests.reporting.scripted import incident, run, skipped


def curve(logger, name):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row.get(name)]


def test_every_total_is_logged_without_entering_the_trainers_metrics(tmp_path):
    logger = CSVLogger(tmp_path)
    status = Status(1024.0, 2, 3, {Cause.DATA: 2, Cause.PRECISION: 4}, {"layer": "own"}, 0.25)
    trainer = run(tmp_path, lambda reporter, step: reporter.status(step, status), logger=logger)
    expected = {
        **{"loss_scale": 1024, "loss_scale_log2": 10, "fp32_share": 0.25},
        **{"nonfinite_events": 6, "skipped_batches": 2, "retried_steps": 3},
        **{f"cause/{cause}": status.causes.get(cause, 0) for cause in Cause},
    }
    assert {name: curve(logger, f"amp/{name}") for name in expected} == {
        name: [(0, value)] for name, value in expected.items()
    }
    assert not trainer.callback_metrics and not trainer.logged_metrics


def test_an_event_is_flushed_at_its_own_step_and_drawn_as_a_jump(tmp_path):
    logger = CSVLogger(tmp_path)

    def each_step(reporter, step):
        if step == 0:
            reporter.status(step, Status())
        if step == 7:
            reporter.incident(incident(step), skipped(1))
            assert curve(logger, "amp/cause/data") == [(0, 0), (6, 0), (7, 1)]

    run(tmp_path, each_step, steps=8, logger=logger, log_every_n_steps=1000)
    assert curve(logger, "amp/loss_scale") == []


def test_counts_at_zero_are_written_only_at_the_ends_and_before_they_rise(tmp_path):
    logger = CSVLogger(tmp_path)
    run(tmp_path, lambda reporter, step: reporter.status(step, skipped(int(step >= 4))), steps=7, logger=logger)
    assert curve(logger, "amp/skipped_batches") == [(0, 0), (3, 0), (4, 1), (5, 1), (6, 1)]
    assert curve(logger, "amp/cause/math") == [(0, 0), (3, 0), (4, 0), (6, 0)]
    assert [step for step, _ in curve(logger, "amp/nonfinite_events")] == list(range(7))


def test_a_change_in_a_step_that_was_already_logged_is_a_jump_too(tmp_path):
    logger = CSVLogger(tmp_path)

    def each_step(reporter, step):
        for scale in {0: [2.0], 5: [2.0, 4.0]}.get(step, []):
            reporter.status(step, Status(loss_scale=scale))

    run(tmp_path, each_step, steps=6, logger=logger)
    assert dict(curve(logger, "amp/loss_scale")) == {0: 2, 4: 2, 5: 4}


def test_each_change_of_the_scale_within_a_step_is_logged_once(tmp_path):
    logger = CSVLogger(tmp_path)

    def each_step(reporter, step):
        for scale in (4.0, 1.0, 1.0, 0.5):
            reporter.status(step, Status(loss_scale=scale))

    run(tmp_path, each_step, logger=logger)
    assert curve(logger, "amp/loss_scale_log2") == [(0, 2), (0, 0), (0, -1)]


def test_an_audit_logs_only_what_it_measured(tmp_path):
    logger = CSVLogger(tmp_path)
    reports = [AuditReport({"a": 9.0, "b": 4.0}, 0.125), AuditReport({"zeros": math.inf}), AuditReport({}, 0.0)]
    run(tmp_path, lambda reporter, step: reporter.audit(step, reports[step]), steps=3, logger=logger)
    assert curve(logger, "amp/min_headroom") == [(0, 4)]
    assert curve(logger, "amp/min_headroom_log2") == [(0, 2)]
    assert curve(logger, "amp/grad_underflow") == [(0, 0.125), (2, 0)]
