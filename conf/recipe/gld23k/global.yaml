# @package _global_
# The paper has no global experiment on gld23k. These are its global settings for CIFAR-10.
rounds: "${by:${model.name},{supernet: 50, else: 100}}"
local_epochs: "${by:${model.name},{supernet: 5, else: 20}}"
lr: "${by:${model.name},{supernet: 0.025, else: 0.08}}"
alpha_lr: 3.0e-4
schedule: cosine
batch_size: 64
eval_every: 10
model: { channels: 16, cells: 8 }
retrain: { rounds: 500, local_epochs: 15, lr: 0.025, drop_path: 0.5 }
