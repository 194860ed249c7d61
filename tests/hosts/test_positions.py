"""An incident says where in the data it happened."""

import pytest

from amp_recipes import attach
from tests.hosts.hugging_face import images, make_trainer, vit
from tests.loop import loops

hugging_face = pytest.mark.cpu_only("accelerate does not know the simulated device")


def positions(guard):
    return [(each.stage, each.epoch, each.batch_index) for each in guard.incidents]


def test_a_plain_loop_counts_its_training_batches_and_each_evaluations():
    with loops.guarded(model := loops.mlp()) as guard:
        for _ in range(2):
            loops.train(guard, model, loops.batches(3, nan_in=[2]))
            for x, _ in loops.batches(2, nan_in=[1]):
                guard.evaluate(model, x)
    assert positions(guard) == [("train", None, 2), ("validate", None, 1), ("train", None, 5), ("validate", None, 1)]


@hugging_face
@pytest.mark.usefixtures("fp16_as_on_cuda")
def test_a_trainer_counts_within_each_epoch_and_each_evaluation(tmp_path):
    trainer = make_trainer(vit(), images(nan=[6]), tmp_path, num_train_epochs=2, gradient_accumulation_steps=2)
    with attach(trainer) as guard:
        trainer.train()
        trainer.evaluate(images(nan=[2]))
        trainer.predict(images(nan=[0]))
    assert positions(guard) == [("train", 0, 3), ("train", 1, 3), ("validate", 1, 1), ("predict", 1, 0)]


@hugging_face
@pytest.mark.usefixtures("fp16_as_on_cuda")
def test_a_trainer_that_resumes_within_an_epoch_counts_on_from_there(tmp_path):
    def train(resume_from=None):
        trainer = make_trainer(vit(), images(nan=[6]), tmp_path, save_strategy="steps", save_steps=2)
        with attach(trainer) as guard:
            trainer.train(resume_from_checkpoint=resume_from)
        return positions(guard)

    assert train() == train(str(tmp_path / "checkpoint-2")) == [("train", 0, 3)]
