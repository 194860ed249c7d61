"""`amp-recipes report`, on the folders of real runs."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from amp_recipes import AmpGuard, NumericsError
from amp_recipes.incident import Action, AuditReport, Cause, Status
from amp_recipes.recipes.run import run as run_recipe
from amp_recipes.recipes.settings import Settings
from amp_recipes.reporting.history import History, timestamp
from amp_recipes.reporting.incident_log import IncidentLog
from amp_recipes.reporting.page.folder import read_folder
from amp_recipes.reporting.page.verdict import pins_of, tally, verdict_on
from amp_recipes.reporting.reporter import Reporter
from tests.recipes.conftest import QUIET_CPU, composed
from tests.reporting.page.folders import page_of, train, words
from tests.reporting.scripted import incident
from tests.toys import Toy, fit, mlp, overflowing_mlp, regression

pytestmark = pytest.mark.cpu_only("it only reads what a run has left")

FIXTURES = Path(__file__).parents[2] / "fixtures"


def scripted(folder, *incidents, headroom=100.0, error=None, ends=True):
    reporter = Reporter(str(folder))
    reporter.loss(0, 1.0)
    reporter.audit(0, AuditReport({"layer": headroom}))
    for each in incidents:
        reporter.incident(replace(each, run=reporter.history.run, time=timestamp()), Status())
    reporter.ended_by(error)
    if ends:
        reporter.close()


def verdicts(folder):
    return [verdict_on(run) for run in read_folder(str(folder))[0]]


def test_the_page_of_a_cured_run_has_each_part_in_order_and_no_path(tmp_path, capsys):
    fit(Toy(overflowing_mlp(), regression(4, nan_in=[2])), AmpGuard(), default_root_dir=tmp_path / "logs")
    page = page_of(tmp_path / "logs")
    text = words(page.partition("<body>")[2])
    parts = [
        "Cured: fp16 overflow in net.0 (Linear)",
        'amp_recipes.keep_in_fp32(model, ["net.0"])',
        "1 of 4 training batches (25%) was skipped",
        "training loss",
        "sample 3 of `batch[0]` holds NaN",
        "Nearest to overflow room by step net.0 none 0",
        "fp16: 6.1e-5 to 65504",
        "net.0 with its children",
        f"torch {torch.__version__}",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert "toys.py:" in text and str(tmp_path) not in page and str(Path(__file__).parents[3]) not in page
    assert "Cured: fp16 overflow" in capsys.readouterr().out


def test_a_stop_is_the_verdict_until_the_run_is_resumed(tmp_path):
    model = mlp()
    state = train(model, regression(3), tmp_path)
    with pytest.raises(NumericsError):
        train(model, regression(nan_in=[1, 2]), tmp_path, state, patience=2)
    (stop,) = verdicts(tmp_path)
    assert (stop.tone, stop.headline) == ("bad", "Stopped: non-finite data in the batch")
    assert "2 skipped batches in a row" in stop.reason and stop.to_do.startswith("Repair or filter out")

    train(model, regression(3), tmp_path, state)
    (run,), _ = read_folder(str(tmp_path))
    assert [[point[0] for point in part.losses] for part in run.parts] == [[0, 1, 2], [3], [3, 4, 5]]
    assert verdict_on(run).headline == "Skipped: non-finite data in the batch"


def test_several_runs_open_with_the_latest_and_list_the_others(tmp_path, capsys):
    scripted(tmp_path, incident(action=Action.STOPPED))
    scripted(tmp_path / "version_1", incident(1), incident(2))
    scripted(tmp_path)
    assert [verdict.tone for verdict in verdicts(tmp_path)] == ["bad", "warning", "good"]
    text = words(page_of(tmp_path).partition("<body>")[2])
    assert text.index("the latest of 3 runs") < text.index("Healthy") < text.index("version_1") < text.index("Stopped")
    assert capsys.readouterr().out.startswith("The latest of 3 runs")


@pytest.mark.parametrize(
    ("incidents", "options", "headline", "to_do"),
    [
        ([], {}, "Healthy: no incident", "Nothing."),
        ([], {"headroom": 1.2}, "No incident, but layer is near overflow", "keep_in_fp32"),
        ([incident()], {"error": MemoryError("/a/secret")}, "The run ended with MemoryError", "traceback"),
        ([incident(advice="Mend it.")], {"error": KeyboardInterrupt()}, "Skipped: bad batch", "Mend it."),
        ([incident(), incident(action=Action.REPORTED, advice="First.")], {}, "Not cured: bad batch", "First."),
        ([incident(cause=Cause.UNKNOWN)] * 2 + [incident(advice="Known.")], {}, "Skipped: bad batch", "Known."),
    ],
)
def test_the_verdict_names_what_matters_most(tmp_path, incidents, options, headline, to_do):
    scripted(tmp_path, *incidents, **options)
    (verdict,) = verdicts(tmp_path)
    assert verdict.headline == headline and to_do in verdict.to_do


def test_an_error_comes_with_the_incident_that_may_have_caused_it(tmp_path):
    scripted(tmp_path, incident(3), incident(7), error=AssertionError())
    (verdict,) = verdicts(tmp_path)
    assert verdict.reason == 'The last incident before it was "step 7: bad batch".'


def test_a_run_whose_incidents_are_lost_is_not_called_healthy(tmp_path):
    scripted(tmp_path, incident(0), incident(1), incident(2, action=Action.STOPPED))
    log = tmp_path / "incidents.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    (run,), _ = read_folder(str(tmp_path))
    assert tally(run) == "1 incident: 1 skipped. The log lacks 2 more."

    log.unlink()
    (verdict,) = verdicts(tmp_path)
    assert verdict.tone == "bad" and "had 3 incidents, but its log is missing" in verdict.reason


def test_a_launched_run_is_not_said_to_be_free_of_divergence(tmp_path):
    History(launch="a launch").save(str(tmp_path))
    (verdict,) = verdicts(tmp_path)
    assert "only in a Trainer" in verdict.reason and "no divergence" not in verdict.reason


def test_a_damaged_and_half_written_folder_gives_what_it_can(tmp_path):
    scripted(tmp_path, incident(0), incident(1), ends=False)
    (history,) = tmp_path.glob("run-*.json")
    fields = json.loads(history.read_text())
    damaged = [history.read_text()[:50], "[]", {"losses": [[1]]}, {"modules": []}, {"format_version": 9}]
    for number, content in enumerate(damaged):
        text = content if isinstance(content, str) else json.dumps(fields | content)
        (tmp_path / f"run-20200101-000000-{number}.json").write_text(text)
    with (tmp_path / "incidents.jsonl").open("ab") as log:
        log.write(b'\xff not a line\n{"step": 7, "sta')
    text = words(page_of(tmp_path))
    assert "2 incidents: 2 skipped" in text and "still going, or it was killed" in text
    assert "incidents.jsonl: 1 line could not be read" in text and "upgrade amp-recipes" in text
    assert text.count("was left out") == len(damaged)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("", None, "holds no incidents.jsonl"), ("absent", None, "is not a folder"), ("", "junk\n", "can be read")],
)
def test_a_folder_with_nothing_to_show_is_a_clear_error(tmp_path, capsys, name, content, message):
    if content:
        (tmp_path / "incidents.jsonl").write_text(content)
    with pytest.raises(SystemExit, match="1"):
        page_of(tmp_path / name)
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_a_recipes_fault_is_called_simulated(tmp_path):
    overrides = ["+recipe=super_resolution", "trainer.max_steps=1", "data.patch_size=16", "data.val_patches=1"]
    with mock.patch.dict(os.environ):  # seed_everything writes to it
        run_recipe(Settings.from_config(composed(*overrides, "callbacks.checkpoint=null", *QUIET_CPU)), tmp_path)
    (run,), _ = read_folder(str(tmp_path))
    assert run.simulated.startswith("Simulated fault") and run.simulated in page_of(tmp_path).partition("</header>")[0]


def test_the_logs_of_earlier_releases_give_a_verdict_and_their_pins(tmp_path):
    for version in (1, 2):
        (tmp_path / f"version_{version}").mkdir()
        shutil.copy(FIXTURES / f"incidents_v{version}.jsonl", tmp_path / f"version_{version}" / "incidents.jsonl")
    first, second = read_folder(str(tmp_path))[0]
    assert pins_of(first) == {"model": {"stem.0": "all"}}
    assert verdict_on(second).to_do.startswith("Repair or filter out")
    assert "Cured: fp16 overflow in stem.0 (Conv2d)" in words(page_of(tmp_path))


def test_no_field_of_an_incident_brings_a_folder_or_a_value_into_the_page(tmp_path):
    where = "The last good checkpoint is /home/ann lee/runs/last.ckpt."
    message = f"step 0: a fault\n  x failed with KeyError: 'patient 7'. The same step runs in fp32.\n  {where}"
    fields = {"source": "C:\\Users\\ann\\train.py:3", "module": "/home/ann/x", "advice": where, "message": message}
    IncidentLog(str(tmp_path)).append(incident(cause=Cause.MATH, **fields))
    text = words(page_of(tmp_path))
    assert "last.ckpt" in text and "train.py:3" in text and "KeyError" in text
    assert not any(private in text for private in ("ann ", "ann/", "ann\\", "home", "Users", "patient"))
