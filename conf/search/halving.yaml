name: halving
_target_: fednas.config.settings.Halves
images: 512 # training images over all sites that score each candidate; the best then get four times as many
head_images: 16384 # training images over all sites that fit the last layers of the winning networks
lend: false # true has a site run networks above its budget once, so that its images help fit their heads
