"""Start DQN from recorded play: write a Minari dataset, then fill a new model's buffer from it."""

import argparse

import minari
from stable_baselines3 import DQN

from replaybank import CompressedReplayBuffer, make_env
from replaybank.adapters.minari import export_dataset, fill_buffer

GAME = "BreakoutNoFrameskip-v4"


def dqn(**settings):
    return DQN("CnnPolicy", make_env(GAME, 1, seed=0), replay_buffer_class=CompressedReplayBuffer, **settings)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="breakout/random-v0", help="recorded first, if it is not there")
    parser.add_argument("--steps", type=int, default=2_000, help="to record, and to train for")
    args = parser.parse_args(argv)

    if args.dataset not in minari.list_local_datasets():
        player = dqn(learning_starts=args.steps).learn(args.steps)  # all warm-up: random play
        dataset = export_dataset(player.replay_buffer, args.dataset, description=f"Random play of {GAME}")
        print(f"Recorded {dataset.total_episodes} episodes in {dataset.storage.data_path}")

    # The dataset stands in for the warm-up, so learning starts at once.
    model = dqn(learning_starts=0, seed=0)
    recorded = fill_buffer(model.replay_buffer, args.dataset)
    model.learn(args.steps)
    print(f"Trained from {recorded:,} recorded transitions and {model.num_timesteps:,} new ones")


if __name__ == "__main__":
    main()
