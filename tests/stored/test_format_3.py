"""A checkpoint of format 3 from the midst of a rise, and a run's folder, which every later version must open."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.page.folder import read_folder
from tests.divergence.runs import batches, final_loss
from tests.divergence.test_rollback import spiked
from tests.hosts.lightning_driver import Lightning
from tests.reporting.page.folders import page_of, train, words
from tests.stored.test_format_2 import FIXTURES, SAVED_AT
from tests.toys import overflowing_mlp, regression

FOLDER = FIXTURES / "run_v3"


def write_fixtures():
    """How the committed files were made. They are never made again."""

    def without_folder(incident):
        return {**incident, "source": Path(incident["source"]).name}

    data = batches(SAVED_AT)
    data[-1][0][3, 1] = torch.nan
    spiked(Lightning).train(data, save_to=FIXTURES / "format_3.ckpt")
    saved = torch.load(FIXTURES / "format_3.ckpt", weights_only=True)
    saved["amp_recipes"]["incidents"] = list(map(without_folder, saved["amp_recipes"]["incidents"]))
    torch.save(saved, FIXTURES / "format_3.ckpt")

    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        train(overflowing_mlp(), regression(10, nan_in=[2]), folder)
        shutil.copy(*Path(folder).glob("run-*.json"), FOLDER)
        lines = Path(folder, "incidents.jsonl").read_text().splitlines()
    (FOLDER / "incidents.jsonl").write_text("".join(f"{json.dumps(without_folder(json.loads(x)))}\n" for x in lines))


def test_the_checkpoint_resumes_and_goes_back_to_its_restore_point():
    run = spiked(Lightning).train(batches(34)[SAVED_AT:], resume_from=FIXTURES / "format_3.ckpt")
    stored, new = run.guard.incidents
    assert (stored.cause, new.action) == ("data", "rolled_back") and stored.run not in (None, new.run)
    assert "went back to step 21" in new.message and new.figures["loss"] > new.figures["usual_loss"]
    assert final_loss(run.net) < 0.3


def test_the_log_opens_with_its_further_fields():
    pinned, skipped = read_incidents(FOLDER)
    assert pinned.figures["peak"] > pinned.figures["limit"] == 65504 and "keep_in_fp32" in pinned.advice
    assert pinned.time < skipped.time and (FOLDER / f"run-{skipped.run}.json").exists()


@pytest.mark.cpu_only("it only reads")
def test_the_history_opens_whole_and_gives_a_report(tmp_path):
    (run,), problems = read_folder(str(FOLDER))
    (history,) = run.parts
    assert (problems, len(run.incidents), len(history.losses), history.pins) == ([], 2, 9, {"model": {"0": "all"}})
    assert [(column.step, column.at_fault) for column in history.columns] == [(0, [0]), (8, [])]
    text = words(page_of(shutil.copytree(FOLDER, tmp_path / "run")))
    assert "Cured: fp16 overflow in module '0'" in text and "Magnitudes in the modules at fault" in text
