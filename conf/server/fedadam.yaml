name: fedadam
_target_: fednas.federation.server_rules.FedAdam
lr: 0.01
momentum: 0.9 # β₁
beta2: 0.99
tau: 0.001
