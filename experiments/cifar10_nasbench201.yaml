# A search from scratch for one NAS-Bench-201 cell, which is then looked up in that benchmark's table.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10
  - override /partition: iid
  - override /space: nasbench201
  - override /search: evolution

dataset: { limit: 4000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 6 }
model: { channels: 8, cells: 3 }
search: { shared_rounds: 0, population: 12, images: 300 }
val_share: 0.3
test_share: 0.02 # few, since the benchmark's table gives the score that counts
clients_per_round: null
optimizer: adamw
lr: 0.01
batch_size: 48
rounds: 1
