# A searched genotype against random ones and the small CNN: 4,000 CIFAR-10 images at 16 px.
defaults:
  - override /dataset: cifar10
  - override /baseline_model: cnn

dataset: { limit: 4000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 4 }
model: { channels: 8, cells: 3 }
batch_size: 32
schedule: cosine_rounds
local_epochs: 1
alpha_lr: 0.01
eval_every: 20
# The CNN has no search, so these two give it the retraining's rounds and a rate of its own.
rounds: "${by:${model.name},{cnn: 40, else: 10}}"
lr: "${by:${model.name},{cnn: 0.03, else: 0.1}}"
retrain: { rounds: 40, local_epochs: 1, lr: 0.1, drop_path: 0.0 }

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      baseline: fednas,random,fedavg
      seed: 0,1,2
