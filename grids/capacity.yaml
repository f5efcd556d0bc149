#!/usr/bin/env -S iclsweep run
# Ottlik et al. (2024), Figures 1 and 5: the transition against width, depth, heads and epochs.
# On CPUs the cheapest cells run first. Cells with m = 256 need a GPU.
name: capacity
cells:
  task: normal_means
  k: [1, 2, 4, 8, 16, 32, 64, 128, 256]
  m: 16
  l: 4
  h: 4
  epochs: 100000
  seed: [0, 1, 2]
variants:
  - {m: [4, 16, 64]}
  # The wide models' transition is near the paper's largest k, so their range extends to k = 1024.
  - {m: 64, k: [512, 1024]}
  - {m: 256, k: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024], lr: 1e-4, weight_decay: 1e-4, epochs: 500000}
  - {l: [1, 2, 4, 8]}
  - {h: [1, 2, 4, 8]}
  - {epochs: [100, 300, 900, 2700, 8100, 24300, 72900]}
evaluate:
  samples: 512
  distributions: [train, prior]
  baselines: [memorization, shrinkage]
