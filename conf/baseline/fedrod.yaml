name: fedrod
_target_: fednas.learners.fedrod.FedRod
