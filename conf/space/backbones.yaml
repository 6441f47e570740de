# @package _global_
defaults:
  - override /search@_global_.search: halving
  - override /model@_global_.model: backbone

space:
  name: backbones
  _target_: fednas.spaces.backbones.Backbones
  # timm's names, by rising ImageNet accuracy. These all have the Apache 2.0 licence.
  architectures:
    - mobilenetv3_small_050.lamb_in1k
    - mobilenetv3_small_100.lamb_in1k
    - mobilenetv4_conv_small.e2400_r224_in1k
    - mobilenetv3_large_100.ra_in1k
    - efficientnet_b0.ra_in1k
    - vit_small_patch14_dinov2.lvd142m
  sizes: [64, 96, 128, 160, 192, 224] # a transformer takes the nearest multiple of its patches
  max_macs: 3000000000 # leaves out costlier sizes, except an architecture's smallest, so that a run takes minutes

pretrained: true
tuning: auto
optimizer: adamw
lr: "${by:${tuning},{full: 1.0e-4, else: 0.001}}"
