import pytest

from tests.support.brokers import Broker

MACHINES = ("good", "evil", "a/+ #é:%u")


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("mosquitto", marks=pytest.mark.mosquitto)]
)
def broker(request):
    with Broker(request.param, MACHINES) as running:
        yield running
