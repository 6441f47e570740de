name: backbone # whichever network space=backbones finds
_target_: fednas.models.backbone.Backbone
