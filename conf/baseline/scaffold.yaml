# @package _global_
baseline:
  name: scaffold
  _target_: fednas.learners.scaffold.Scaffold
momentum: 0.0 # its control variates hold for plain SGD
