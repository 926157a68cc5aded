"""The backends as a test's parameter, and the one Ray cluster that all tests of a process share."""

import functools

import pytest

HEAD_CPUS = 2


@functools.cache
def cluster():
    """It ends with this process. Lost nodes are noticed within seconds, where Ray's default takes far longer."""
    from ray.cluster_utils import Cluster

    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    head = {"num_cpus": HEAD_CPUS, "include_dashboard": False, "_system_config": checks}
    return Cluster(initialize_head=True, head_node_args=head)


def on_ray(**settings):
    return {"backend": "ray", "address": cluster().address, **settings}


@pytest.fixture(params=["process", pytest.param("ray", marks=pytest.mark.cluster)], name="backend")
def each_backend(request):
    """Keyword arguments for `RewardPool` and `TextVecEnv`."""
    return on_ray() if request.param == "ray" else {}
