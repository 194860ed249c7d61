from dataclasses import dataclass

import torch

from amp_recipes.incident import Status
from tests.reporting.scripted import bad_batch_at_every_step, incident, run, said


@dataclass
class Sample:
    image: torch.Tensor


def test_no_batch_is_saved_unless_asked_for(tmp_path):
    run(tmp_path, bad_batch_at_every_step)
    assert (tmp_path / "incidents.jsonl").exists() and not list(tmp_path.glob("batch*"))


def test_the_first_batches_are_saved_and_named_under_their_incidents(tmp_path, caplog):
    run(tmp_path, bad_batch_at_every_step, steps=3, save_batches=2)
    files = sorted(tmp_path.glob("*.pt"))
    assert [torch.load(file, weights_only=True).tolist() for file in files] == [[0, 0], [1, 1]]
    assert said(caplog)[:2] == ["step 0: bad batch", f"  The batch is saved in {files[0]}"]


def test_the_limit_holds_across_resumes_and_nothing_is_replaced(tmp_path, caplog):
    for _ in range(3):
        run(tmp_path, bad_batch_at_every_step, save_batches=2)
    assert len(list(tmp_path.glob("*step0.pt"))) == 2
    assert "not saved" in said(caplog)[-2]


def test_a_slice_is_saved_without_the_data_set_that_it_views(tmp_path):
    data_set = torch.arange(1_000_000.0)
    batch = {"samples": [Sample(data_set[:4])], "name": "first"}
    run(tmp_path, lambda reporter, step: reporter.save_batch(incident(), batch), save_batches=1)
    (file,) = tmp_path.glob("*.pt")
    assert file.stat().st_size < 10_000
    assert torch.load(file, weights_only=False)["samples"][0].image.tolist() == [0, 1, 2, 3]


def test_a_batch_that_cannot_be_pickled_leaves_no_file_and_uses_no_place(tmp_path, caplog):
    def each_step(reporter, step):
        reporter.save_batch(incident(step), (lambda: None) if step < 2 else torch.ones(1))
        reporter.incident(incident(step), Status())

    run(tmp_path, each_step, steps=3, save_batches=1)
    assert [path.name for path in tmp_path.glob("batch*")] == ["batch-rank0-1-train-step2.pt"]
    assert sum("could not write the failed batch" in line for line in said(caplog)) == 1
