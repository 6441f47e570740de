defaults:
  - override /model@_global_.model: resnet18
  - override /partition@_global_.partition: auto

name: table
_target_: fednas.data.table.Table
root: null # the CSV or .xlsx file; its paths start from its own folder
columns: { path: path, label: label, client: client, group: group, split: split }
encoding: null # null detects UTF-8, UTF-16 or Windows-1252
sheet: null # the sheet of an .xlsx file; null is the one that has the columns
images: [] # folders that hold the images, if not the table's own
ignore: [] # patterns of files and folders to leave out
group: auto # keeps files with alike names in one split; or a regular expression for the group, or null
rename: null # classes to rename or merge, as {dogs:dog}
frame: null # which frame of a volume or clip to read: first, middle or a number from 0
limit: null
image_size: 128
skip_bad: false # leave out images that are missing or damaged
bits: null # how many bits 16-bit files really use; null is 12 or 16, by the dataset's brightest pixel
window: null # [low,high]: the values that are black and white in images of more than 8 bits
decoding: null # the version of our rules for reading images; null is the newest, and a stored run keeps its own
augment: { mean: [0.5], std: [0.5], shift: 4, resized_crop: false, flip: false, cutout: 0 }
