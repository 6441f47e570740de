# @package _global_
defaults:
  - /recipe/cifar10/global@_global_
