name: evolution
_target_: fednas.config.settings.Evolving
generations: 3
population: 6 # candidates for each budget in a generation
images: 96 # a client scores each candidate with this many training and validation images
fill: 0.75 # a candidate must use at least this share of its budget
shared_rounds: null # rounds that first train the candidates' shared weights; null is 10, or 0 if pretrained
trial_epochs: null # epochs that each candidate trains before it is scored; null is 2, or 0 if pretrained
