name: ditto
_target_: fednas.learners.ditto.Ditto
pull: 1.0 # λ, towards the round's global model
