defaults:
  - override /model@_global_.model: cnn

name: digits
_target_: fednas.data.digits.Digits
root: null
limit: null
image_size: 8
augment: { mean: [0.5], std: [0.5], shift: 0, resized_crop: false, flip: false, cutout: 0 }
