import torch
from hypothesis import HealthCheck, settings

# The networks here are tiny, and the test workers share the cores.
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
