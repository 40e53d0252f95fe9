import multiprocessing

import torch
from hypothesis import HealthCheck, settings

# The networks here are tiny, and the test workers share the cores.
torch.set_num_threads(1)

# Keep the platform's default. Importing TorchRL would change it to "spawn" for all the other tests.
multiprocessing.set_start_method(multiprocessing.get_start_method(), force=True)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
