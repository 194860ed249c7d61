"""A container's memory limit, in simulated cgroup files, and the restore point's file."""

import pytest
import torch

from amp_recipes.divergence.free_memory import free_memory
from amp_recipes.divergence.storage import NoRoom, Storage

V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 100"}
V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 600\ninactive_file 100"}


def simulate(root, listing, folder, figures):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(listing)
    (group := root / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in figures.items():
        (group / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("listing", "folder", "figures"),
    [
        ("0::/", "", V2),
        ("0::/job/step", "job", V2),
        ("5:cpu:/\n4:memory:/docker/1f", "memory", V1),
        ("4:memory:/slurm/job\n0::/", "memory/slurm/job", V1),
    ],
)
def test_the_limit_counts_and_the_cache_does_not(listing, folder, figures, tmp_path):
    assert free_memory(simulate(tmp_path, listing, folder, figures)) == 400


def test_without_a_limit_it_is_the_machines(tmp_path):
    assert free_memory(tmp_path) > 1e6
    assert free_memory(simulate(tmp_path, "0::/", "", V2 | {"memory.max": "max"})) > 1e6


def test_the_file_has_no_name_that_a_kill_could_leave(tmp_path):
    storage = Storage({"weight": (torch.Size([8]), torch.float32)}, str(tmp_path), on_disk=True, sharers=1)
    assert storage.tensors["weight"].fill_(2).sum() == 16
    assert list(tmp_path.iterdir()) == []


def test_the_folders_name_stays_text(tmp_path):
    folder = str(tmp_path / "a\nb\x1b")
    assert Storage({}, folder, on_disk=True, sharers=1).place.endswith(r"a\nb\x1b")
    with pytest.raises(NoRoom, match=r"a\\nb\\x1b has"):
        Storage({"weight": (torch.Size([2**60]), torch.float32)}, folder, on_disk=True, sharers=1)
