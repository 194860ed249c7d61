import html
import io
import math
import re

import numpy as np
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from amp_recipes.incident import AuditReport, Cause, Status
from amp_recipes.reporting import metrics
from amp_recipes.reporting.scalars import gauge_scalars
from tests.reporting.scripted import Board, incident, run, said, skipped

NAMES = ["__init__._a_", "a|b", "<script>alert(1)</script>", "`a`|``b", "![x](y) *z* &amp;", "back\\", "a\\|b"]


def board_after(tmp_path, each_step, steps=1, **logger_options):
    logger = TensorBoardLogger(tmp_path, **logger_options)
    run(tmp_path, each_step, steps=steps, logger=logger)
    return Board(logger.log_dir)


def shown_as_code(page):
    return [html.unescape(text) for text in re.findall("<code>(.*?)</code>", page, flags=re.DOTALL)]


@pytest.mark.parametrize("prefix", ["", "first"])
def test_each_chart_of_the_layout_finds_its_one_curve(tmp_path, prefix):
    logger = TensorBoardLogger(tmp_path, prefix=prefix)

    def each_step(reporter, step):
        logger.log_metrics({"train_loss": 1.0, "val_loss": 1.0}, step)
        reporter.status(step, Status(loss_scale=8.0))
        reporter.audit(step, AuditReport({"layer": 5.0}, 0.1))
        reporter.log([(step, gauge_scalars(dict.fromkeys(metrics.NAMES, 2.0)))])

    run(tmp_path, each_step, logger=logger)
    events = Board(logger.log_dir).events
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    drawn = []
    for chart in (chart for category in layout.category for chart in category.chart):
        (tag,) = (tag for tag in events.Tags()["scalars"] if re.match(chart.multiline.tag[0], tag))
        drawn.append(tag.removeprefix("first-"))
    assert {"train_loss", "amp/loss_scale_log2", *(f"amp/cause/{cause}" for cause in Cause)} <= set(drawn)


def test_incidents_of_one_step_get_a_card_each_until_they_flood(tmp_path):
    def each_step(reporter, step):
        for count in range(1, 106):
            reporter.incident(incident(3, message=f"number {count}"), skipped(count))

    board = board_after(tmp_path, each_step)
    assert [(step, shown_as_code(page)) for step, page in board.texts("amp/incidents/002")] == [(3, ["number 2\n"])]
    assert len(board.texts("amp/incidents/")) == 105
    assert len(board.texts("amp/incidents/later")) == 5


def test_names_stay_text_in_incidents_and_tables(tmp_path):
    message = "\n".join([*NAMES, "```", "", "<div>", "[link]: nowhere"])

    def each_step(reporter, step):
        reporter.incident(incident(message=message), skipped(1, fp32_modules=dict.fromkeys(NAMES, "own")))
        reporter.audit(step, AuditReport(dict.fromkeys(NAMES, 4.0)))

    board = board_after(tmp_path, each_step)
    assert shown_as_code(board.texts("amp/incidents/")[0][1]) == [message + "\n"]
    for table in ("amp/fp32_modules", "amp/least_headroom"):
        ((_, page),) = board.texts(table)
        assert shown_as_code(page) == NAMES
        assert page.count("<td>") == 2 * len(NAMES)


def test_the_table_of_pins_is_written_when_they_change(tmp_path):
    pins = [{}, {"a": "own"}, {"a": "own"}, {"a": "all", "": "own"}]
    board = board_after(tmp_path, lambda reporter, step: reporter.status(step, Status(fp32_modules=pins[step])), 4)
    tables = dict(board.texts("amp/fp32_modules"))
    assert list(tables) == [1, 3]
    assert "own code" in tables[3] and "its children" in tables[3]


@pytest.mark.parametrize("layers", [3, 2000])
def test_the_one_tight_layer_shows_in_its_place_in_the_map(tmp_path, layers):
    headroom = {f"layer{index}": 0.5 if index == 2 * layers // 3 else 300.0 for index in range(layers)}
    board = board_after(tmp_path, lambda reporter, step: reporter.audit(step, AuditReport(headroom)))
    (event,) = board.events.Images("amp/headroom_by_layer")
    pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))[:-90]  # less the scale
    column = pixels[:, pixels.shape[1] // 3].astype(int)
    tight = np.flatnonzero((column == (128, 0, 38)).all(axis=1))
    safe = np.flatnonzero((column[:, 0] > 240) & (column[:, 2] < 150))
    assert 0 < len(tight) < len(safe)
    assert tight.min() > np.median(safe)
    assert shown_as_code(board.texts("amp/least_headroom")[0][1])[0] == f"layer{2 * layers // 3}"


def test_extreme_headroom_is_drawn(tmp_path, caplog):
    reports = [{"over": 0.0, "zeros": math.inf, "tiny": 1e12}, {"bf16": 3e38, "": 1e80}, {"größe\n" * 40: 2.0}]
    board = board_after(tmp_path, lambda reporter, step: reporter.audit(step, AuditReport(reports[step])), 3)
    assert [event.step for event in board.events.Images("amp/headroom_by_layer")] == [2]
    assert not any("could not" in line for line in said(caplog))
