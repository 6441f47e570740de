name: timm
_target_: fednas.models.timm_models.timm_network
architecture: resnet18.a1_in1k
