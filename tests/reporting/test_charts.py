"""The figures that show a divergence coming, against values worked out beside the run."""

import csv

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from amp_recipes import AmpGuard, Guard
from tests.divergence.runs import batches
from tests.divergence.test_rollback import ROLL_BACK, Spiked
from tests.toys import Toy, fit, mlp


def curves(tmp_path, model, guard, **options):
    logger = CSVLogger(tmp_path)
    fit(model, guard, logger=logger, log_every_n_steps=2, **options)
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    return {name: {int(row["step"]): float(row[name]) for row in rows if row[name]} for name in rows[0]}


@pytest.mark.parametrize(("precision", "accumulate"), [("bf16-mixed", 1), ("16-mixed", 2), ("16-true", 2)])
def test_the_gradient_norm_the_update_and_the_largest_activation(precision, accumulate, tmp_path):
    class Measured(Toy):
        def loss(self, batch):
            hidden = self.net[0](batch[0])
            outputs = self.net[2](self.net[1](hidden))
            true["max_activation"][self.global_step] = float(max(t.detach().abs().max() for t in (hidden, outputs)))
            return (outputs - batch[1]).square().mean()

        def on_before_optimizer_step(self, optimizer):
            weights = optimizer.param_groups[0]["params"]
            matrices = [weight for weight in weights if weight.dim() > 1]
            norm = torch.nn.utils.get_total_norm
            true["grad_norm"][self.global_step] = float(norm([weight.grad for weight in weights]))
            true["update_ratio"][self.global_step] = float(0.1 * norm([w.grad for w in matrices]) / norm(matrices))

    torch.compiler.reset()
    true = {"grad_norm": {}, "update_ratio": {}, "max_activation": {}}
    model = Measured(mlp(), batches(5 * accumulate), optimizer=lambda toy: torch.optim.SGD(toy.parameters(), 0.1))
    logged = curves(tmp_path, model, AmpGuard(), precision=precision, accumulate_grad_batches=accumulate)
    for name, values in true.items():
        steps = (1, 3) if name == "max_activation" else (0, 1, 3)
        assert logged[f"amp/{name}"] == pytest.approx({step: values[step] for step in steps}, rel=1e-3)


def test_a_divergence_and_a_rollback_are_marked(tmp_path):
    warned = curves(tmp_path, Spiked(), AmpGuard(), precision="bf16-mixed")
    assert (warned["amp/loss_is_high"][23], warned["amp/loss_is_high"][24]) == (0, 1)
    undone = curves(tmp_path, Spiked(), AmpGuard(**ROLL_BACK), precision="bf16-mixed")
    assert (undone["amp/loss_is_high"][27], undone["amp/loss_is_high"][28]) == (1, 0)
    assert (undone["amp/rollbacks"][27], undone["amp/rollbacks"][28]) == (0, 1)


@pytest.mark.cpu_only("it compiles")
def test_a_compiled_function_is_not_compiled_again_for_the_charts(tmp_path):
    def count_graphs(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, net = [], mlp()
    loss = torch.compile(lambda x, y: (net(x) - y).square().mean(), backend=count_graphs)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with Guard(net, dtype=torch.float32, log_dir=tmp_path) as guard:
        for batch in batches(51):
            guard.run(lambda batch: loss(*batch).backward(), batch)
            optimizer.step()
            optimizer.zero_grad()
    assert len(graphs) == 1
