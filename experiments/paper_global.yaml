# The paper's global experiment: search on its 16 clients, then retrain. It needs a GPU.
defaults:
  - override /partition: paper
  - override /dataset: cifar10
