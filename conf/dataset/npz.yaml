# @package _global_
# These defaults are included here, since a file in recipe/ would also apply to a user's dataset of this name.
defaults:
  - /recipe/folder/global@_global_
  - override /model@_global_.model: cnn
  - override /partition@_global_.partition: auto
  - _self_

dataset:
  name: npz
  _target_: fednas.data.npz.Npz
  root: null # the .npz file
  # The arrays' names, without any train_ or _test. null is images and labels, or x and y.
  columns: { image: null, label: null, client: client, group: group, split: split }
  ignore: [] # splits to leave out
  rename: null # classes to rename or merge, as {dogs:dog}
  frame: null # which frame of a volume or clip to read: first, middle or a number from 0
  limit: null
  image_size: 28
  bits: null # how many bits 16-bit arrays really use; null is 12 or 16, by the brightest pixel
  window: null # [low,high]: the values that are black and white, unless the arrays are uint8
  decoding: null # the version of our rules for reading images; null is the newest, and a stored run keeps its own
  augment: { mean: [0.5], std: [0.5], shift: 2, resized_crop: false, flip: false, cutout: 0 }
