#!/usr/bin/env -S iclsweep run
# Normal means on two small models: the wider model's transition is at a larger k.
name: quickstart
cells:
  task: normal_means
  k: [1, 2, 4, 8, 16, 32, 64]
  m: [4, 16]
  l: 2
  h: 2
  epochs: [900, 2700]
  seed: [0, 1, 2]
