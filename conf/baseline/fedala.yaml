name: fedala
_target_: fednas.learners.fedala.FedAla
layers: 1 # that are mixed, from the head down
sample_share: 0.8 # of a client's images, on which it learns the mix
mix_lr: 1.0
