name: halving
_target_: fednas.config.settings.Halves
images: 512 # training images of all sites, for every candidate; the best then get four times as many
head_images: 16384 # for the winners' heads
lend: false # true lets sites run networks above their budget once, to lend them their sums
