"""Train DQN on an Atari game with prioritized replay and three-step returns."""

import argparse

from replaybank import PrioritizedDQN, make_env


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="PongNoFrameskip-v4")
    parser.add_argument("--steps", type=int, default=5_000, help="learning a game takes about a million")
    args = parser.parse_args(argv)

    env = make_env(args.game, 1, seed=0)
    model = PrioritizedDQN(
        "CnnPolicy",
        env,
        n_steps=3,
        replay_buffer_kwargs={"alpha": 0.6, "beta": 0.4},
        learning_starts=min(args.steps // 2, 20_000),
        target_update_interval=2_000,
        exploration_final_eps=0.01,
        seed=0,
        verbose=1,
    )
    model.learn(args.steps)
    env.close()

    buffer = model.replay_buffer
    weights = buffer.sample(256).weights
    print(f"{buffer.size():,} transitions; beta has reached {buffer.beta:g}")
    print(f"Importance weights in a batch run from {weights.min():.3f} to {weights.max():.3f}")


if __name__ == "__main__":
    main()
