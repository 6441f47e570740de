name: fedrep
_target_: fednas.learners.fedrep.FedRep
head_epochs: 10 # a round's epochs on the head alone, before local_epochs on the body
