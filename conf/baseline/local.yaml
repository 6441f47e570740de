name: local
_target_: fednas.learners.ditto.Local
