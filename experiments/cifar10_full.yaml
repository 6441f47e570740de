# The paper's personalized setting on all of CIFAR-10, at a size that takes hours on a CPU.
defaults:
  - override /partition: lda
  - override /mode: personalized
  - override /dataset: cifar10
  - override /baseline_model: resnet8

model: { channels: 8, cells: 5 }
rounds: 20
eval_every: 20
