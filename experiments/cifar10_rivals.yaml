# The personalized baselines under strong label skew, at a size that one core tunes in hours.
# compare.py tunes and runs them all.
defaults:
  - override /partition: lda
  - override /mode: personalized
  - override /dataset: cifar10
  - override /baseline_model: small_cnn

dataset: { limit: 10000, image_size: 16, augment: { shift: 0, flip: false, cutout: 0 } }
partition: { clients: 20, alpha: 0.1, min_images: 40 }
clients_per_round: null
val_share: 0.3
official_test: true
rounds: 20
eval_every: 20
lr: 0.02
adapt_epochs: 5 # for every method that fine-tunes, as FedBABU's authors do
