name: timm
_target_: fednas.models.timm_models.timm_network
architecture: resnet18.a1_in1k
revision: 2 # the version of our way of assembling the network; a stored run keeps its own
