# @package _global_
baseline:
  name: scaffold
  _target_: fednas.learners.scaffold.Scaffold
momentum: 0.0 # SCAFFOLD's control variates are right only for plain SGD
