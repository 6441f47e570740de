# @package _global_
baseline:
  name: fedprox
  _target_: fednas.learners.named.FedProx
proximal: 0.01 # μ: how strongly the weights are pulled towards the round's global model
