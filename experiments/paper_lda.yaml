# The paper's personalized comparison on CIFAR-10 under LDA, with its lr sweep. It needs GPUs.
defaults:
  - override /partition: lda
  - override /mode: personalized
  - override /dataset: cifar10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      baseline: fednas,fedavg,ditto,perfedavg,maml
      lr: 0.001,0.003,0.01,0.03,0.1,0.3
