# The paper's personalized CIFAR-10 setting on two cores, by the search among pretrained backbones.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10
  - override /space: backbones

rounds: 0
