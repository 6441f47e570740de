name: cnn
_target_: fednas.models.baselines.cnn
