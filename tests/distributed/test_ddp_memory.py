"""One of two ranks is short of memory, which is simulated."""

import torch
import torch.distributed as dist

from amp_recipes import AmpGuard
from tests.distributed.two_ranks import agreed, train
from tests.integrations.lightning.models import Net, assert_same
from tests.toys import is_traced, short_of_memory


class ShortWhenTraced(Net):
    def features(self, batch):
        return short_of_memory(lambda: dist.get_rank() == 1 and is_traced())(super().features(batch))


class ShortOncePinned(Net):
    def features(self, batch):
        return short_of_memory(lambda: dist.get_rank() == 1 and self.trainer.callbacks[0].fp32_modules)(
            super().features(batch)
        )


def error_of(rank, *args, **options):
    try:
        train(rank, *args, **options)
    except torch.OutOfMemoryError as error:
        return str(error)


def test_both_ranks_give_up_the_audit(pair):
    guarded = agreed(pair.run(train, AmpGuard, model=ShortWhenTraced))
    assert guarded.incidents == []
    assert_same(guarded.state, pair.run(train)[0].state)


def test_both_ranks_give_up_the_diagnosis(pair):
    guarded = agreed(pair.run(train, AmpGuard, {0: {2: "overflow"}}, model=ShortWhenTraced))
    assert (guarded.story, guarded.status.fp32_modules) == ([(0, 2, "unknown", "skipped")], {})
    assert guarded.updates == [[1], [1], [0], [1], [1], [1]]


def test_both_ranks_raise_if_the_cured_batch_does_not_fit(pair):
    errors = pair.run(error_of, AmpGuard, {0: {2: "overflow"}}, model=ShortOncePinned)
    assert errors == ["Rank 1 ran out of memory.", "Out of memory (simulated)."]
