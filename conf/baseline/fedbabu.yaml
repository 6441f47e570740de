# @package _global_
baseline:
  name: fedbabu
  _target_: fednas.learners.fedbabu.FedBabu
adapt_epochs: 5 # FedBABU's authors fine-tune for as many epochs
