# @package _global_
dataset:
  image_size: ${largest:${space.sizes}} # store images at the largest size that a candidate takes
lr: "${by:${tuning},{full: 1.0e-4, else: 0.001}}"
