name: label_skew
_target_: fednas.data.partition.LabelSkew
clients: 4
classes: 5
min_images: 10
