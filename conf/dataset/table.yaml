defaults:
  - override /model@_global_.model: resnet18
  - override /partition@_global_.partition: auto

name: table
_target_: fednas.data.table.Table
root: null # the CSV or .xlsx file; its paths start from its own folder
columns: { path: path, label: label, client: client, group: group, split: split }
encoding: null # UTF-8, UTF-16 or Windows-1252, as the file shows
sheet: null # of a workbook; null is the one that has the columns
images: [] # folders that hold the images, if not the table's own
ignore: [] # patterns of files and folders to leave out
group: auto # files whose names differ only in their last part; or a regular expression, or null
rename: null # classes to rename or merge, as {dogs:dog}
frame: null # of volumes and clips: first, middle or a number from 0
limit: null
image_size: 128
skip_bad: false # leave out images that are missing or damaged
bits: null # in use in 16-bit files; null is 12 or 16, by the dataset's brightest pixel
window: null # [low,high]: the values that are black and white in images of more than 8 bits
decoding: null # the version of the rules for reading; a stored run keeps its own
augment: { mean: [0.5], std: [0.5], shift: 4, resized_crop: false, flip: false, cutout: 0 }
