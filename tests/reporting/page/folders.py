"""Folders as runs leave them, and what their pages say."""

import html
import math
import re

import torch
from torch import nn

from amp_recipes import Guard
from amp_recipes.incident import Action, AuditReport, Cause, Status
from amp_recipes.reporting.history import MODEL, timestamp
from amp_recipes.reporting.page.cli import main
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from tests.reporting.scripted import incident

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "$\\frac$ {{ 7 * 7 }} &amp;",
    "größe\x1b\udc80",
]


def page_of(folder):
    main([str(folder)])
    return (folder / "report.html").read_text(encoding="utf-8")


def words(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style.*?</style>|<[^>]*>", " ", page)).split())


def train(model, batches, folder, state=None, **options):
    """A plain loop in fp16 on the CPU. Returns the guard's state."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    with Guard(model, log_dir=folder, init_scale=256.0, **options) as guard:
        if state is not None:
            guard.load_state_dict(state)

        @guard.protect
        def forward_backward(x, y):
            with guard.autocast():
                loss = nn.functional.mse_loss(model(x), y)
            guard.scaler.scale(loss).backward()

        for batch in batches:
            optimizer.zero_grad()
            forward_backward(*batch)
            guard.scaler.step(optimizer)
            guard.scaler.update()
        return guard.state_dict()


def write_large_run(folder, *, modules=1000, incidents=1000):
    """Simulated records, through a real Reporter. The modules at fault have the `HOSTILE` names."""
    names = [f"model.decoder.layers.{index // 8}.feed_forward.projection_{index % 8}" for index in range(modules)]
    names[modules // 2 : modules // 2 + len(HOSTILE)] = HOSTILE
    rooms = {name: 2.0 ** (14 - 8 * index / modules) for index, name in enumerate(names)}
    report = AuditReport(rooms, footroom=rooms, modules=tuple(names), dtypes=("fp16",))
    reporter = Reporter(str(folder))
    reporter.history.pins[MODEL] = dict.fromkeys(HOSTILE, "all")
    for step in range(incidents):
        reporter.loss(step, 1 + math.exp(-step / 100))
        fields = {"module": names[step % modules]}
        if step < len(HOSTILE):
            name = HOSTILE[step]
            site = Site(name, "addmm")
            origin = Origin(OriginKind.COMPUTED, site, dtype="fp16", true_peak=9e4, spread=((12, 9), (16, 1)))
            reporter.range(step, MODEL, report, [origin])
            message = f"step {step}: fp16 overflow in {name}"
            fields = {"module": name, "cause": Cause.PRECISION, "action": Action.PINNED, "message": message}
        reporter.incident(incident(step, run=reporter.history.run, time=timestamp(), **fields), Status())
    reporter.close()
