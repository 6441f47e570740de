name: timm
_target_: fednas.models.timm_models.timm_network
architecture: resnet18.a1_in1k
revision: 2 # of how the network is put together. Stored runs keep theirs
