# @package _global_
defaults:
  - /recipe/cifar10/personalized@_global_
