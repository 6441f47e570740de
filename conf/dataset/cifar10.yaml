name: cifar10
_target_: fednas.data.cifar10.Cifar10
root: null # a local copy; null downloads the dataset
url: null # a mirror of the official cifar-10-python.tar.gz
limit: null
image_size: 32
augment:
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  shift: 4
  resized_crop: false
  flip: true
  cutout: 16
