name: fedproto
_target_: fednas.learners.fedproto.FedProto
pull: 1.0 # λ: how strongly an image's features are pulled towards its class's global mean
