# @package _global_
# A ResNet-18, or a part of one, has to be trained, and small images keep that quick.
dataset: { image_size: 64 }
rounds: 6
eval_every: 6
