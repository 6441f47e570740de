name: fedavg
_target_: fednas.federation.server_rules.ServerRule
