# @package _global_
# These defaults are included here, since a file in recipe/ would also apply to a user's dataset of this name.
defaults:
  - /recipe/folder/global@_global_
  - override /model@_global_.model: cnn
  - override /partition@_global_.partition: auto
  - _self_

dataset:
  name: huggingface
  _target_: fednas.data.huggingface.HuggingFace
  root: null # a local folder; give this or repository
  repository: null # a name on the Hub, such as flwrlabs/femnist
  subset: null
  revision: null # a branch, tag or commit
  # null is the column called image or label, or else the only one of that type.
  columns: { image: null, label: null, client: client, group: group, split: split }
  ignore: [] # splits to leave out
  group: auto # keeps files with alike names in one split; or a regular expression for the group, or null
  rename: null # classes to rename or merge, as {dogs:dog}
  frame: null # which frame of a volume or clip to read: first, middle or a number from 0
  limit: null
  image_size: 32
  skip_bad: false # leave out images that are missing or damaged
  bits: null # how many bits 16-bit files really use; null is 12 or 16, by the dataset's brightest pixel
  window: null # [low,high]: the values that are black and white in images of more than 8 bits
  decoding: null # the version of our rules for reading images; null is the newest, and a stored run keeps its own
  augment: { mean: [0.5], std: [0.5], shift: 2, resized_crop: false, flip: false, cutout: 0 }
