defaults:
  - override /partition@_global_.partition: natural

name: gld23k
_target_: fednas.data.gld23k.Gld23k
root: null # a local copy; null downloads the dataset
splits_url: https://storage.googleapis.com/tff-datasets-public
images_url: https://fedcv.s3-us-west-1.amazonaws.com/landmark/images.zip
min_user_images: 201 # the paper keeps the users with more than 200; 1 keeps them all
# Personalized clients hold out test images of their own, so the dataset's test images need no download.
official_test: "${by:${mode.name},{personalized: ${official_test}, transfer: ${official_test}, else: true}}"
limit: null
image_size: 224
skip_bad: false # leave out images that are missing or damaged
augment: { mean: [0.5], std: [0.5], shift: 0, resized_crop: true, flip: true, cutout: 0 }
