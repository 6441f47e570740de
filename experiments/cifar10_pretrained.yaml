# The paper's personalized CIFAR-10 setting on two cores, from the weights of a pretrained ResNet-18.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10
  - override /space: resnet
  - override /search: evolution

dataset: { image_size: 80, augment: { shift: 6, cutout: 0 } }
search: { budgets: 0.8, fill: 0.6, images: 128 }
pretrained: true
closed_form_head: true
keep_better: true
optimizer: adamw
lr: 0.001
min_lr: 5.0e-5
adapt_lr: 2.0e-4
schedule: cosine_rounds
clients_per_round: 4
rounds: 36
eval_every: 36
