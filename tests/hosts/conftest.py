import pytest

from tests.hosts.lightning_driver import Lightning
from tests.hosts.plain_driver import PlainLoop

HOSTS = [Lightning, PlainLoop]


@pytest.fixture(params=HOSTS, ids=lambda host: host.__name__)
def host(request):
    return request.param
