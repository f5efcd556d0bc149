"""The grid that most tests start from."""

SMALL_GRID = "cells: {task: normal_means, k: [2, 4], m: 4, l: 1, h: 1, epochs: 20}\n"
