# Each writer of MNIST is a client, and a quarter of them never train. mnist_writers/run.sh makes
# the file, and tunes and runs the methods.
defaults:
  - override /mode: personalized
  - override /dataset: npz
  - override /baseline_model: resnet8

dataset: { image_size: 16, augment: { shift: 1 } }
val_share: 0.2
test_share: 0.4
unseen_clients: 0.25
clients_per_round: 6
rounds: 20
eval_every: 20
batch_size: 24
local_epochs: 1
lr: 0.05
adapt_lr: 0.01
alpha_lr: 0.01
search: { halves: false }
model: { channels: 8, cells: 3 }
