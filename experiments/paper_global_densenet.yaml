# The baseline of the paper's global experiment: FedAvg on DenseNet201. It needs a GPU.
defaults:
  - override /partition: paper
  - override /dataset: cifar10
  - override /baseline: fedavg
