name: derived
_target_: fednas.models.derived.DerivedNetwork
