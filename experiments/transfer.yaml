# Each client's own network on digits: trained together by weight sharing, and alone.
defaults:
  - override /mode: transfer

partition: { clients: 12 }
batch_size: 16
eval_every: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      retrain.share_weights: true,false
      seed: 0,1,2
