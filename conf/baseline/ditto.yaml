name: ditto
_target_: fednas.learners.ditto.Ditto
pull: 1.0 # λ: how strongly a client's own model is pulled towards the global one
