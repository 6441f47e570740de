# The paper's personalized comparison on gld23k, with its lr sweep. It needs GPUs.
defaults:
  - override /mode: personalized
  - override /dataset: gld23k

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      baseline: fednas,fedavg,ditto,perfedavg,maml
      lr: 0.001,0.003,0.01,0.03,0.1,0.3
