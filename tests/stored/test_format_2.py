"""A checkpoint and a log of format 2, from the midst of a rise, which every later version must open."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from amp_recipes.reporting import read_incidents
from tests.divergence.runs import batches, final_loss
from tests.divergence.test_rollback import spiked
from tests.hosts.lightning_driver import Lightning

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED_AT = 25


def write_fixtures():
    """How the committed files were made. They are never made again."""
    data = batches(SAVED_AT)
    data[-1][0][3, 1] = torch.nan
    run = spiked(Lightning).train(data, save_to=FIXTURES / "format_2.ckpt")
    saved = torch.load(FIXTURES / "format_2.ckpt", weights_only=True)
    incidents = [replace(each, source=Path(each.source).name).to_dict() for each in run.guard.incidents]
    saved["amp_recipes"]["incidents"] = incidents
    torch.save(saved, FIXTURES / "format_2.ckpt")
    lines = (json.dumps({**fields, "format_version": 2}) + "\n" for fields in incidents)
    (FIXTURES / "incidents_v2.jsonl").write_text("".join(lines))


def test_the_checkpoint_resumes_and_goes_back_to_its_restore_point():
    run = spiked(Lightning).train(batches(34)[SAVED_AT:], resume_from=FIXTURES / "format_2.ckpt")
    assert [(cause, action) for _, cause, _, action in run.incidents] == [
        ("data", "skipped"),
        ("divergence", "rolled_back"),
    ]
    assert "went back to step 21" in run.guard.incidents[1].message
    assert final_loss(run.net) < 0.3


def test_the_log_opens_with_its_further_fields():
    (incident,) = read_incidents(FIXTURES / "incidents_v2.jsonl")
    assert (incident.cause, incident.epoch, incident.batch_index, incident.pins) == ("data", 0, SAVED_AT - 1, {})
