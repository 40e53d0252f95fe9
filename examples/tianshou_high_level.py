"""Train Tianshou's DQN on an Atari game from a compressed buffer, with the high-level API.

Tianshou's experiments need its `eval` extra: pip install "tianshou[eval]"
"""

import argparse

from tianshou.env.atari.atari_network import IntermediateModuleFactoryAtariDQN
from tianshou.highlevel.config import OffPolicyTrainingConfig
from tianshou.highlevel.experiment import DQNExperimentBuilder, ExperimentConfig
from tianshou.highlevel.params.algorithm_params import DQNParams

from replaybank.adapters.tianshou import AtariEnvFactory, AtariEpochStopCallback, CompressedCollectorFactory


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="AsterixNoFrameskip-v4")
    parser.add_argument("--steps", type=int, default=4_000, help="learning a game takes millions")
    args = parser.parse_args(argv)

    training = OffPolicyTrainingConfig(
        max_epochs=1,
        epoch_num_steps=args.steps,
        num_training_envs=4,
        buffer_size=100_000,
        collection_step_num_env_steps=20,
        update_step_num_gradient_steps_per_sample=0.1,
        batch_size=32,
    )
    dqn = DQNParams(lr=1e-4, n_step_return_horizon=3, target_update_freq=500, eps_training=0.1)
    config = ExperimentConfig(seed=0, watch=False, persistence_enabled=False)
    result = (
        DQNExperimentBuilder(AtariEnvFactory(args.game, frame_stack=4), config, training)
        .with_dqn_params(dqn)
        .with_model_factory(IntermediateModuleFactoryAtariDQN())
        .with_epoch_stop_callback(AtariEpochStopCallback(args.game))
        .with_collector_factory(CompressedCollectorFactory())
        .build()
        .run()
    )
    buffer, score = result.world.training_collector.buffer, result.trainer_result.best_reward
    print(f"Best score {score:g}; {len(buffer):,} transitions in {buffer.nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
