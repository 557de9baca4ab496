import pytest

from tests.conftest import cpu_cluster
from tests.engine.harm import settle


@pytest.fixture(scope="session")
def expendable_cluster():
    with cpu_cluster(3) as client:
        yield client


@pytest.fixture
def client(expendable_cluster):
    """Three workers, which a test may kill. Their nannies replace them."""
    settle(expendable_cluster, 3)
    return expendable_cluster
