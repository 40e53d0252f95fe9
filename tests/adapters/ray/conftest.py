import os
import tempfile
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from replaybank.adapters.ray.connection import loopback_settings
from tests.adapters.ray.sharing import NODE

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def cluster():
    """A real Ray cluster of two nodes, both on loopback."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short, for Ray's socket paths
        pytest.MonkeyPatch.context() as patch,
        loopback_settings(),
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'src'}")
        patch.setenv("OMP_NUM_THREADS", "1")
        cluster = Cluster()
        try:
            # A node that refuses connections is found dead in a second or two; a slow one gets its time.
            health = {"health_check_period_ms": 300}
            cluster.add_node(include_dashboard=False, _system_config=health, **NODE)
            cluster.add_node(resources={"second": 1}, **NODE)
            ray.init(cluster.address, logging_level="WARNING")
            # Actors are spread only over nodes that the first one has heard from.
            ray.get(ray.remote(num_cpus=0, resources={"second": 1})(lambda: None).remote())
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
