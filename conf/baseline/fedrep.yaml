name: fedrep
_target_: fednas.learners.fedrep.FedRep
head_epochs: 10 # on the head, before the body's local_epochs
