name: fedala
_target_: fednas.learners.fedala.FedAla
layers: 1 # how many layers mix local and global weights, counted from the last
sample_share: 0.8 # the share of a client's images on which it learns that mix
mix_lr: 1.0 # the mix's learning rate
