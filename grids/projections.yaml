#!/usr/bin/env -S iclsweep run
# Ottlik et al. (2024), Figures 2, 3 and 6 to 42: estimates on the pool's two principal axes.
name: projections
cells:
  task: normal_means
variants:
  - k: 8
    m: 16
    l: 2
    h: 2
    epochs:
      [0, 1000, 2000, 3000, 4000, 5000, 6000, 7000, 8000, 9000, 10000, 11000, 12000, 13000,
       14000, 15000, 16000, 17000, 18000, 19000, 20000, 21000, 22000, 23000, 24000, 25000,
       26000, 27000, 28000, 29000, 30000, 31000, 32000, 33000, 34000, 35000, 36000]
  - {k: 32, m: 4, l: 1, h: 1, epochs: [0, 20000, 90000]}
evaluate:
  projections: 256
transitions:
  axis: epochs
