defaults:
  - override /model@_global_.model: derived

name: random
_target_: fednas.learners.supervised.Learner
