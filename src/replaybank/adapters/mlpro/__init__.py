"""SB3 algorithms as MLPro policies. Needs the extra `replaybank[mlpro]`."""

from replaybank._extras import require

require("mlpro.rl", "mlpro")

from replaybank.adapters.mlpro.envs import DummyEnv, VecExtractDictObs  # noqa: E402
from replaybank.adapters.mlpro.policy import WrPolicySB32MLPro  # noqa: E402

__all__ = ["DummyEnv", "VecExtractDictObs", "WrPolicySB32MLPro"]
