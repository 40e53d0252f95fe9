"""Train Tianshou's DQN on an Atari game from a compressed buffer, with the procedural API."""

import argparse

from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector
from tianshou.env.atari.atari_network import DQNet
from tianshou.trainer import OffPolicyTrainerParams

from replaybank.adapters.tianshou import CompressedVectorReplayBuffer, make_atari_env


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="AsterixNoFrameskip-v4")
    parser.add_argument("--steps", type=int, default=4_000, help="learning a game takes millions")
    args = parser.parse_args(argv)

    game, training_envs, test_envs = make_atari_env(args.game, 0, num_training_envs=4, num_test_envs=1)
    network = DQNet(*game.observation_space.shape, action_shape=game.action_space.n)
    policy = DiscreteQLearningPolicy(model=network, action_space=game.action_space, eps_training=0.1)
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=1e-4), n_step_return_horizon=3, target_update_freq=500
    )

    buffer = CompressedVectorReplayBuffer(100_000, buffer_num=len(training_envs))
    result = algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(algorithm, training_envs, buffer, exploration_noise=True),
            test_collector=Collector(algorithm, test_envs),
            max_epochs=1,
            epoch_num_steps=args.steps,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=0.1,
            batch_size=32,
        )
    )
    for envs in (game, training_envs, test_envs):
        envs.close()
    print(f"Best score {result.best_reward:g}; {len(buffer):,} transitions in {buffer.nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
