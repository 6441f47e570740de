defaults:
  - override /search@_global_.search: evolution

name: resnet
_target_: fednas.spaces.resnet.ResNets
