"""Places for the scalars and the dashboard: a host's logger, or a TensorBoard run of the guard's own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from typing_extensions import override

from amp_recipes.reporting.tensorboard import Dashboard
from amp_recipes.torch_hooks.private_training import drop_event_files

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Output(ABC):
    """A place for scalars. Any of its methods may raise.

    Attributes:
        dashboard: None unless this is a TensorBoard run.
        dead: Whether nothing more can be written.
    """

    name: str
    dashboard: Dashboard | None = None
    dead = False
    _writer: SummaryWriter | None = None

    @abstractmethod
    def open(self) -> None:
        """Prepare to write. It is called once, and only in the process that writes."""

    @abstractmethod
    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    def close(self) -> None:
        self.flush()

    def show_dashboard(self, writer: SummaryWriter) -> None:
        self._writer = writer
        self.dashboard = Dashboard(writer)

    def after_disk_error(self) -> None:
        if self._writer is not None:  # its writing thread is dead for good
            self.dead = True
            drop_event_files(self._writer)


class TensorBoardRun(Output):
    name = "TensorBoard"
    _writer: SummaryWriter

    def __init__(self, directory: str) -> None:
        self._directory = directory

    @override
    def open(self) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.dead = True  # unless this works
        self.show_dashboard(SummaryWriter(self._directory))
        self.dead = False

    @override
    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    @override
    def flush(self) -> None:
        self._writer.flush()

    @override
    def close(self) -> None:
        self._writer.close()
