#!/usr/bin/env -S iclsweep run
# Three initial values of k. `refine` adds values near the estimated transition.
name: refine
cells:
  task: normal_means
  k: [1, 16, 256]
  m: 16
  l: 2
  h: 2
  epochs: 2700
  seed: [0, 1, 2]
refine:
  tolerance: 0.05
