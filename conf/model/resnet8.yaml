name: resnet8
_target_: fednas.models.resnet.resnet8
