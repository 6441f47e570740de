# A first look at personalized FedNAS on gld23k, in about 15 minutes on a laptop.
# It has the paper's 27 clients with 100 images each, so its accuracy is not the paper's.
defaults:
  - override /dataset: gld23k
  - override /mode: personalized

dataset: { limit: 2700, image_size: 96 }
model: { channels: 8, cells: 5 }
rounds: 150
alpha_lr: 0.003
eval_every: 30
