import json
import tracemalloc
from pathlib import Path

import fsspec
import pytest

from amp_recipes.incident import Cause, Status
from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.incident_log import LONGEST_LINE, IncidentLog
from tests.reporting.scripted import bad_batch_at_every_step, incident, run

FIXTURE = Path(__file__).parents[1] / "fixtures" / "incidents_v1.jsonl"


def test_a_healthy_run_leaves_no_log(tmp_path):
    run(tmp_path, lambda reporter, step: reporter.status(step, Status()))
    with pytest.raises(FileNotFoundError, match="only when a run has an incident"):
        read_incidents(tmp_path)


def test_an_incident_is_on_disk_before_the_run_goes_on(tmp_path):
    odd = incident(module="größe|<b>", message="two\nlines\u2028and more")

    def each_step(reporter, step):
        reporter.incident(odd, Status())
        assert json.loads((tmp_path / "incidents.jsonl").read_bytes()) == {**odd.to_dict(), "format_version": 3}

    run(tmp_path, each_step)
    assert read_incidents(tmp_path / "incidents.jsonl") == [odd]


@pytest.mark.parametrize(("bytes_lost", "surviving_steps"), [(0, [0, 1]), (1, [0, 1]), (2, [0]), (60, [0])])
def test_a_log_cut_by_a_kill_is_read_and_appended_to(tmp_path, bytes_lost, surviving_steps):
    log = tmp_path / "incidents.jsonl"
    run(tmp_path, bad_batch_at_every_step, steps=2)
    log.write_bytes(log.read_bytes()[: log.stat().st_size - bytes_lost])
    assert [found.step for found in read_incidents(log)] == surviving_steps

    run(tmp_path, lambda reporter, step: reporter.incident(incident(9), Status()))
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [*surviving_steps, 9]


def test_a_remote_directory_gets_the_log_and_the_batches(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    run(url, bad_batch_at_every_step, steps=2, save_batches=1)
    assert read_incidents(url) == [incident(0), incident(1)]
    assert len(fsspec.filesystem("memory").glob(f"{url}/*.pt")) == 1


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "incidents.jsonl").write_text('{"format_version": 99, "renamed": 1}\n')
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        read_incidents(tmp_path)


@pytest.mark.parametrize("damage", ['{"step": 3\n', "[1, 2]\n", '{"format_version": 1}\n', "step,loss"])
def test_a_damaged_line_is_named(tmp_path, damage):
    run(tmp_path, bad_batch_at_every_step)
    with (tmp_path / "incidents.jsonl").open("a") as log:
        log.write(damage)
    with pytest.raises(ValueError, match="line 2 is not an incident"):
        read_incidents(tmp_path)


def test_a_log_of_the_first_format_still_opens():
    found = [(each.step, each.cause, each.module, each.op, each.action) for each in read_incidents(FIXTURE)]
    assert found == [
        (60, "data", "stem.0", "convolution", "skipped"),
        (238, "precision", "stem.0", "convolution", "pinned"),
    ]


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_and_every_name_comes_back_as_written(tmp_path, cause):
    name = "\x1b[2J\n\udc80\U00020bb7"  # a file name that is not UTF-8 holds a lone surrogate
    written = incident(cause=cause, module=name, source=name, message=name, epoch=1, pins={name: "own"})
    IncidentLog(str(tmp_path)).append(written)
    assert read_incidents(tmp_path) == [written]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("step", "3"), ("step", True), ("step", -1), ("step", 1.5), ("message", None), ("module", 7)],
        *[("phase", "sideways"), ("cause", []), ("pins", ["a"]), ("pins", {"a": "some"}), ("surplus", 1)],
        *[("format_version", "2"), ("format_version", 0)],
    ],
)
def test_a_field_of_the_wrong_type_is_named(tmp_path, field, value):
    fields = {**incident().to_dict(), "format_version": 2, field: value}
    (tmp_path / "incidents.jsonl").write_text(f"\n{json.dumps(fields)}\n")
    with pytest.raises(ValueError, match=rf"line 2 is not an incident \({field}"):
        read_incidents(tmp_path)


@pytest.mark.parametrize("line", ["[" * 200_000 + "\n", '{"a":' * 200_000], ids=["whole", "unended"])
def test_deep_nesting_is_refused_and_appended_to(tmp_path, line):
    log = tmp_path / "incidents.jsonl"
    log.write_text(line)
    with pytest.raises(ValueError, match="line 1 is not an incident"):
        read_incidents(log)
    IncidentLog(str(tmp_path)).append(incident(9))
    assert json.loads(log.read_text().splitlines()[1])["step"] == 9


@pytest.mark.parametrize("start", [b"not a log\n", b"{"])
def test_a_huge_file_is_refused_and_appended_to_in_little_memory(tmp_path, start):
    log, size = tmp_path / "incidents.jsonl", 64 * LONGEST_LINE
    with log.open("wb") as file:
        file.write(start)
        file.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 1 is not an incident"):
            read_incidents(log)
        IncidentLog(str(tmp_path)).append(incident(9))
        assert tracemalloc.get_traced_memory()[1] < size / 8
    finally:
        tracemalloc.stop()
    with log.open("rb") as file:
        file.seek(size)
        assert json.loads(file.read())["step"] == 9


def test_a_store_whose_files_come_in_blocks_is_read(tmp_path):
    class InBlocks(fsspec.spec.AbstractBufferedFile):  # as S3's and HTTP's files are
        def _fetch_range(self, start, end):
            return Path(self.path).read_bytes()[start:end]

    class Store(fsspec.implementations.local.LocalFileSystem):
        protocol = "blocks"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("blocks://")

        def _open(self, path, **options):
            return InBlocks(self, path)

    fsspec.register_implementation("blocks", Store, clobber=True)
    IncidentLog(str(tmp_path)).append(incident(9))
    assert read_incidents(f"blocks://{tmp_path}") == [incident(9)]


def test_the_log_is_found_from_transformers_output_dir(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/incidents_v2.jsonl"
    (tmp_path / "_amp_recipes").mkdir()
    (tmp_path / "_amp_recipes/incidents.jsonl").write_bytes(fixture.read_bytes())
    assert read_incidents(tmp_path) == read_incidents(fixture) != []
    (tmp_path / "incidents.jsonl").touch()
    assert read_incidents(tmp_path) == []
