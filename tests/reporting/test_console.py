import logging
import sys

import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from amp_recipes.incident import Action, AuditReport, Cause, Status
from tests.reporting.scripted import bad_batch_at_every_step, incident, run, said


def test_an_incident_is_visible_with_no_logging_set_up(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    run(tmp_path, lambda reporter, step: reporter.incident(incident(message="100% NaN: %s"), Status()))
    assert "100% NaN: %s\n" in capsys.readouterr().err


def test_a_flood_is_summarised(tmp_path, caplog):
    run(tmp_path, bad_batch_at_every_step, steps=120)
    lines = said(caplog)
    assert lines[:5] == [f"step {step}: bad batch" for step in range(5)]
    assert len(lines) == 9
    assert "120 training batches skipped: NaN or inf in the batch" in lines[-1]
    assert str(tmp_path / "incidents.jsonl") in lines[-1]


def test_a_flood_over_many_modules_is_summarised_too(tmp_path, caplog):
    run(tmp_path, lambda reporter, step: reporter.incident(incident(step, module=f"m{step}"), Status()), steps=200)
    assert "\n".join(said(caplog)).count("\n") < 35


def test_a_new_cause_a_pin_and_a_stop_show_through_a_flood(tmp_path, caplog):
    news = {
        30: incident(cause=Cause.MATH, message="new cause"),
        **{step: incident(action=Action.PINNED, message=f"pin {step}") for step in range(31, 38)},
        38: incident(action=Action.STOPPED, message="stop"),
    }
    incidents = [news.get(step, incident(step, module=f"m{step}")) for step in range(39)]
    run(tmp_path, lambda reporter, step: reporter.incident(incidents[step], Status()), steps=39)
    assert {found.message for found in news.values()} <= set(said(caplog))


def test_each_module_near_the_limit_is_warned_of_once(tmp_path, caplog):
    audits = [{"a": 2.0, "b": 50.0}, {"a": 1.25, "b": 50.0}, {"a": 1.1, "b": 50.0}, {"a": 1.1, "b": 0.0}]
    run(tmp_path, lambda reporter, step: reporter.audit(step, AuditReport(audits[step])), steps=4)
    first, second = (message.splitlines() for message in said(caplog))
    assert first[0].startswith("step 1") and first[1:-1] == ["  a reached 80% of it"]
    assert second[0].startswith("step 3") and second[1:-1] == ["  b went past it"]


@pytest.mark.parametrize("bar", ["tqdm", "rich"])
def test_a_message_starts_on_a_line_cleared_of_the_progress_bar(tmp_path, capsys, monkeypatch, bar):
    if bar == "rich":
        rich = pytest.importorskip("rich")
        monkeypatch.setattr(rich.get_console(), "__dict__", dict(vars(rich.get_console())))  # the bar reconfigures it
        monkeypatch.setenv("TERM", "xterm")
        callback, line_cleared = RichProgressBar(console_kwargs={"force_terminal": True}), "\x1b[2K"
    else:
        callback, line_cleared = TQDMProgressBar(), " \r"
    handler = logging.StreamHandler(sys.stdout)  # as Hydra's is: made before the bar
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    run(tmp_path, bad_batch_at_every_step, steps=2, callbacks=[callback], enable_progress_bar=True)
    assert f"{line_cleared}step 1: bad batch\n" in capsys.readouterr().out
    assert handler.stream is sys.stdout
