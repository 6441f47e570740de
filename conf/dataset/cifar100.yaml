name: cifar100
_target_: fednas.data.cifar100.Cifar100
root: null # a local copy; null downloads the dataset
url: null # a mirror of the official cifar-100-python.tar.gz
limit: null
image_size: 32
augment:
  mean: [0.5071, 0.4865, 0.4409]
  std: [0.2673, 0.2564, 0.2762]
  shift: 4
  resized_crop: false
  flip: true
  cutout: 16
