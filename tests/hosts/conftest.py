import pytest

from tests import simulated
from tests.hosts.accelerate_driver import Accelerate
from tests.hosts.fabric_driver import Fabric
from tests.hosts.lightning_driver import Lightning, PytorchLightning
from tests.hosts.plain_driver import PlainLoop
from tests.hosts.transformers_driver import Transformers

HOSTS = [Lightning, PlainLoop, Accelerate, Transformers]
if not simulated.is_loaded():  # on a device these do just what Lightning and the plain loop do
    HOSTS += [PytorchLightning, Fabric]


@pytest.fixture(params=HOSTS, ids=lambda host: host.__name__)
def host(request):
    return request.param


def _applies(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return not any(
        name == item.originalname and all(part in item.callspec.id for part in parts)
        for driver in HOSTS
        if any(value is driver for value in given)
        for name, *parts, _reason in driver.not_applicable
    )


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)
