# Your own tensors, from Python: fednas.run(clients=...) chooses this, and sets root and image_size.
defaults:
  - override /partition@_global_.partition: natural
  - override /model@_global_.model: cnn

name: tensors
_target_: fednas.data.own_tensors.OwnTensors
root: null
rename: null # classes to rename or merge, as {dogs:dog}
limit: null
image_size: 32
decoding: null # the version of our rules for reading images; null is the newest, and a stored run keeps its own
augment: { mean: [0.5], std: [0.5], shift: 1, resized_crop: false, flip: false, cutout: 0 }
