# @package _global_
dataset:
  image_size: ${largest:${space.sizes}} # no more pixels are stored than a candidate takes
lr: "${by:${tuning},{full: 1.0e-4, else: 0.001}}"
