name: resnet
_target_: fednas.spaces.resnet.ResNets
