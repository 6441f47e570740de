# Clients that really differ: MNIST's writers, a quarter of whom never train.
# mnist_writers/choose.py writes the file for dataset.root, and compare.py tunes and runs all methods.
defaults:
  - override /partition: natural
  - override /mode: personalized
  - override /dataset: npz
  - override /baseline_model: resnet8

dataset: { columns: { client: writer }, image_size: 16, augment: { shift: 1 } }
val_share: 0.2
test_share: 0.3
unseen_clients: 0.25
clients_per_round: 5
rounds: 20
eval_every: 20
batch_size: 32
select: accuracy
lr: 0.05
alpha_lr: 0.01
search: { halves: false } # so that every method trains w on the same images, in as many steps
model: { channels: 8, cells: 3 }
