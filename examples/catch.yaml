# Settings for examples/catch.py. At 36 pixels, SB3's CNN covers the whole frame.
pixels: true
resize: 36
steps: 6000
eval_every: 500
learning_starts: 500
target_update_interval: 200
train_freq: 2
exploration_fraction: 0.4
gamma: 0.9
