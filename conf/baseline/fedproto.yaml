name: fedproto
_target_: fednas.learners.fedproto.FedProto
pull: 1.0 # λ, towards the global mean of an image's class
