name: resnet18
_target_: fednas.models.baselines.resnet18
