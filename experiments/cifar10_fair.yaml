# The paper's personalized methods on equal terms: the baselines train a ResNet-8, and the official
# test images score every client. compare.py tunes and runs them all.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10
  - override /baseline_model: resnet8

dataset: { limit: 3000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 10 }
val_share: 0.5 # with fewer images, the choice of settings would be mostly noise
official_test: true
rounds: 20
eval_every: 20
lr: 0.05
alpha_lr: 0.01
search: { halves: false } # so that every method trains w on the same images, in as many steps
model: { channels: 8, cells: 3 }
