name: fedper
_target_: fednas.learners.named.FedPer
