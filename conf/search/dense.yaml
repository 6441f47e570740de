name: dense
_target_: fednas.models.architecture.Dense
