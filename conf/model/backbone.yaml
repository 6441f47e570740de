name: backbone # the pretrained network that the search of space=backbones picks
_target_: fednas.models.backbone.Backbone
