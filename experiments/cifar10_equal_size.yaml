# A DARTS search and its retraining. With search=evolution, search.shared_rounds=0 and a
# search.pick, a control takes the search's place, and trains as the searched genotype does.
defaults:
  - override /dataset: cifar10

dataset: { limit: 3000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 4 }
model: { channels: 8, cells: 3 }
batch_size: 32
schedule: cosine_rounds
local_epochs: 1
lr: 0.1
alpha_lr: 0.01
eval_every: 15
rounds: "${by:${search.name},{evolution: ${retrain.rounds}, else: 6}}"
retrain: { rounds: 15, local_epochs: 1, lr: "${lr}", drop_path: 0.0 }
