# DQN on Atari from rl-zoo3, with a million transitions in a compressed buffer. The zoo itself is unchanged:
#
#   python -m rl_zoo3.train --algo dqn --env PongNoFrameskip-v4 --conf-file examples/rl_zoo/dqn.yml
#   python -m rl_zoo3.enjoy --algo dqn --env PongNoFrameskip-v4 --folder logs
atari:
  # The zoo evaluates this string without having imported replaybank.
  replay_buffer_class: "__import__('replaybank').CompressedReplayBuffer"
  buffer_size: 1000000
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  n_timesteps: 10000000
  learning_starts: 100000
  target_update_interval: 1000
  exploration_final_eps: 0.01
