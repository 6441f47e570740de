name: fedavgm
_target_: fednas.federation.server_rules.FedAvgM
lr: 1.0
momentum: 0.9
