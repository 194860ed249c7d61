"""What is accelerate's own in `attach(accelerator, model)`. The shared scenarios cover the rest."""

import json
import math

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.tracking import GeneralTracker
from torch import nn

from amp_recipes import NumericsError, attach
from tests.hosts.hugging_face import (
    PROJECTION,
    assert_equal,
    images,
    make_accelerator,
    run_loop,
    story,
    vit,
    weights,
)

pytestmark = [
    pytest.mark.cpu_only("accelerate does not know the simulated device"),
    pytest.mark.usefixtures("fp16_as_on_cuda"),
]


class Rows(GeneralTracker):
    name, requires_logging_directory, tracker = "rows", False, None

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append((step, values))


def test_counters_ride_on_the_users_rows_and_incidents_go_to_the_project(tmp_path):
    accelerator, model = make_accelerator(log_with=(tracker := Rows()), project_dir=str(tmp_path)), vit()
    accelerator.init_trackers("run")
    run_loop(accelerator, model, images(bright=[2], nan=[4]), attach(accelerator, model))
    assert [(step, row["amp/nonfinite_events"]) for step, row in tracker.rows] == [(0, 0), (1, 1), (2, 2), (3, 2)]
    rows = [json.loads(line) for line in (tmp_path / "incidents.jsonl").read_text().splitlines()]
    assert [row["action"] for row in rows] == ["pinned", "skipped"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("guarded", ["before", "after"])
def test_a_state_passes_between_guarded_and_unguarded_runs(tmp_path, guarded, precision):
    def run(data, when, **options):
        accelerator, model = make_accelerator(precision), vit()
        run_loop(accelerator, model, data, attach(accelerator, model) if when == guarded else None, **options)
        return accelerator, weights(model)

    run(images()[:4], "before")[0].save_state(tmp_path)
    assert_equal(run(images()[4:], "after", resume_from=tmp_path)[1], run(images(), "never")[1])


def test_neither_state_nor_model_is_saved_with_ruined_weights(tmp_path):
    accelerator, model = make_accelerator(), vit()
    run_loop(accelerator, model, images(2), attach(accelerator, model), lr=math.inf)
    with pytest.raises(NumericsError):
        accelerator.save_state(tmp_path)
    with pytest.raises(NumericsError):
        accelerator.save_model(model, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_loop_that_clips_after_every_batch_keeps_an_update_whose_first_batch_was_skipped():
    accelerator, model = make_accelerator("bf16", gradient_accumulation_steps=2), vit()
    scheduler = run_loop(accelerator, model, images(4, nan=[0]), attach(accelerator, model), always_clips=True)
    assert scheduler.last_epoch == 1


def test_one_guard_covers_two_models_that_are_prepared_apart():
    accelerator, first, second = make_accelerator(), vit(), nn.Linear(2, 1)
    guard = attach(accelerator, both := nn.ModuleList([first, second]))
    first, second, optimizer = accelerator.prepare(first, second, torch.optim.SGD(both.parameters(), 0.1))
    before = weights(both)
    guard.run(
        lambda x: accelerator.backward(second(first(x).logits).mean()), images(bright=[0])[0]["pixel_values"][None]
    )
    optimizer.step()
    assert guard.fp32_modules.keys() == {f"0.{PROJECTION}"}
    assert not torch.equal(second.weight, before["1.weight"]) and second.weight.isfinite().all()


def test_an_unwrapped_model_is_saved_and_still_guarded(tmp_path):
    accelerator, model = make_accelerator(), vit()
    run_loop(accelerator, model, images(2, bright=[0]), guard := attach(accelerator, model))
    accelerator.unwrap_model(model, keep_fp32_wrapper=False).save_pretrained(tmp_path)
    assert_equal(weights(type(vit()).from_pretrained(tmp_path)), weights(model))
    with accelerator.autocast():
        assert guard.evaluate(model, images(bright=[0])[0]["pixel_values"][None]).logits.isfinite().all()
    assert story(guard) == [("precision", "pinned")]


def test_accumulate_inside_the_protected_function_is_refused():
    accelerator, model = make_accelerator(), vit()
    with pytest.raises(RuntimeError, match="around the call"):
        attach(accelerator, model).run(lambda: accelerator.accumulate(model))


@pytest.mark.parametrize("prepared", ["model", "optimizer"])
def test_attaching_after_prepare_is_refused(prepared):
    accelerator, model = make_accelerator(), vit()
    accelerator.prepare(model if prepared == "model" else torch.optim.SGD(model.parameters()))
    with pytest.raises(RuntimeError, match=r"before accelerator\.prepare"):
        attach(accelerator, model)


def test_fsdp1_is_refused_by_name():
    accelerator = make_accelerator("no")
    accelerator.state.distributed_type = DistributedType.FSDP  # it cannot start on a CPU
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=1)
    with pytest.raises(ValueError, match="does not support FSDP1"):
        attach(accelerator, vit())
