# A global search and retraining at a size for two cores: 4,000 CIFAR-10 images at 32 px.
defaults:
  - override /dataset: cifar10

dataset: { limit: 4000, augment: { cutout: 0 } }
partition: { clients: 4 }
model: { channels: 8, cells: 3 }
batch_size: 32
schedule: cosine_rounds
rounds: 5
local_epochs: 1
lr: 0.1
alpha_lr: 0.01
retrain: { rounds: 40, local_epochs: 1, lr: 0.1, drop_path: 0.0 }
