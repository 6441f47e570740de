name: densenet201
_target_: fednas.models.baselines.densenet201
