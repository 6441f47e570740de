name: evolution
_target_: fednas.config.settings.Evolving
generations: 3
population: 6 # candidates for each budget in a generation
images: 96 # of a client's training images, and of its validation images, for each candidate
fill: 0.75 # the least share of its budget that a candidate uses
shared_rounds: null # of training drawn networks first; null is 10, or 0 from pretrained weights
trial_epochs: null # of training each candidate; null is 2, or 0 from pretrained weights
