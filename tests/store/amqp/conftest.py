import pytest

from tests.store.amqp.outsider import Outsider


@pytest.fixture
def fleet(make_fleet):
    return make_fleet("rabbitmq")


@pytest.fixture
def outsider(fleet):
    with (found := Outsider(fleet)).connection:
        yield found
