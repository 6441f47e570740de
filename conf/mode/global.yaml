defaults:
  - override /model@_global_.model: densenet201

name: global
