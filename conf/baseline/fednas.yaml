defaults:
  - override /model@_global_.model: supernet

name: fednas
_target_: fednas.learners.search.SearchLearner
