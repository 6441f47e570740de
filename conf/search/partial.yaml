name: partial
_target_: fednas.models.architecture.Partial
