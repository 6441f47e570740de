defaults:
  - override /model@_global_.model: cnn
  - override /partition@_global_.partition: natural

name: echoes
_target_: fednas.data.echoes.Echoes
root: null
sites: [far, far, far, far] # for each site, whether pixels that are near or far apart decide the class
site_images: 800
limit: null
image_size: [8, 32]
augment: { mean: [0.5], std: [0.25], shift: 0, resized_crop: false, flip: false, cutout: 0 }
